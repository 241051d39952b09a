"""Python's operators on symbolic values.

Simplifying a result needs the whole algebra, which is built on the classes of `expr.py`. So the
operators are added to `Symbolic` from here, as torch adds them to `SymInt`.
"""

from collections.abc import Callable
from typing import Any

from shardir.dialects.sizes.calls import arithmetic
from shardir.dialects.sizes.expr import Symbolic, SymbolicError
from shardir.dialects.sizes.intervals import bounds, is_less
from shardir.dialects.sizes.spelling import spell

_Binary = Callable[[Any, Any], Any]

_ARITHMETIC: dict[str, _Binary] = {
    "add": lambda a, b: arithmetic("add", a, b),
    "sub": lambda a, b: arithmetic("sub", a, b),
    "mul": lambda a, b: arithmetic("mul", a, b),
    "truediv": lambda a, b: arithmetic("div", a, b),
    "floordiv": lambda a, b: arithmetic("floordiv", a, b),
    "pow": lambda a, b: arithmetic("pow", a, b),
    "mod": lambda a, b: a - b * (a // b),
    "divmod": lambda a, b: (a // b, a % b),
}


def _is_nonzero(value: Symbolic) -> bool:
    lowest, highest = bounds(value)
    if lowest <= 0 <= highest:
        raise SymbolicError(f"whether {value} is 0")
    return True


def _swapped(operator: _Binary) -> _Binary:
    return lambda a, b: operator(b, a)


_OTHERS: dict[str, Callable[..., Any]] = {
    "neg": lambda a: a * -1,
    "lt": is_less,
    "gt": lambda a, b: is_less(b, a),
    "le": lambda a, b: not is_less(b, a),
    "ge": lambda a, b: not is_less(a, b),
    "bool": _is_nonzero,
    "repr": spell,
}
_REFLECTED = {f"r{name}": _swapped(operator) for name, operator in _ARITHMETIC.items()}

for _name, _method in (_ARITHMETIC | _REFLECTED | _OTHERS).items():
    setattr(Symbolic, f"__{_name}__", _method)
