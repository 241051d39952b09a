"""The values of expressions: in one step, at the symbols' examples, and at their upper bounds."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

from shardir.dialects.sizes.expr import Call, Number, Polynomial, RealCall, Size, Symbol, Symbolic
from shardir.support.caches import shape_cache

Values = Mapping[str, Any]
"""Each symbol's value, by its name."""


def _chunk(size: int, parts: int, index: int) -> int:
    step = (size + parts - 1) // parts
    return max(min(step, size - index * step), 0)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    # These give ints. `min` and `max` also serve for floats.
    "floordiv": operator.floordiv,
    "min": min,
    "max": max,
    "chunk": _chunk,
    "floor": math.floor,
    # These give floats.
    "float": float,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": math.pow,
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tanh")},
}


def evaluate(
    value: Any, values: Values, functions: Mapping[str, Callable[..., Any]] = FUNCTIONS
) -> Any:
    """A number, or nested lists and tuples of them, with the symbols' values put in.

    The values may be of any type that has `+` and `*`, such as a `torch.SymInt`, given `functions`
    that take it.
    """
    match value:
        case Symbol() | Number():
            return values[value.name]
        case Call() | RealCall():
            return functions[value.function](*evaluate(value.args, values, functions))
        case Polynomial():
            terms = (
                [*evaluate(product, values, functions), count] for product, count in value.parts
            )
            return reduce(operator.add, (reduce(operator.mul, term) for term in terms))
        case list():
            return [evaluate(item, values, functions) for item in value]
        case tuple():
            return tuple(evaluate(item, values, functions) for item in value)
        case _:
            return value


def symbols_in(value: Any) -> list[Symbol | Number]:
    """Of a number, or of nested lists and tuples of them, in the order of their first use."""
    if isinstance(value, Symbol | Number):
        return [value]
    if not isinstance(value, Symbolic | list | tuple):
        return []
    inside = value.parts if isinstance(value, Symbolic) else value
    return list(dict.fromkeys(symbol for item in inside for symbol in symbols_in(item)))


def estimate(value: Any) -> Any:
    """The value at the symbols' examples.

    It may guide a choice, but a result must never depend on it.
    """
    if isinstance(value, tuple):  # not cached as a whole, since (0, 4) equals (0.0, 4.0)
        return tuple(map(estimate, value))
    return _at_examples(value) if isinstance(value, Symbolic) else value


def upper_bound(size: Size) -> int:
    """The size when every symbol is at its `max`. One that has none is at its example."""
    return _at_maxima(size) if isinstance(size, Symbolic) else size


@shape_cache
def _at_examples(value: Symbolic) -> Any:
    return evaluate(value, {symbol.name: symbol.example for symbol in symbols_in(value)})


@shape_cache
def _at_maxima(size: Size) -> int:
    limits = {
        symbol.name: getattr(symbol, "max", None) or symbol.example for symbol in symbols_in(size)
    }
    return evaluate(size, limits)
