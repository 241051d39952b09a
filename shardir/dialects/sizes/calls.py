"""The operations on symbolic values.

Each gives its result in the simplest form, which may be a plain number.
"""

import math
import operator
from functools import partial
from typing import Any

from shardir.dialects.sizes.evaluation import FUNCTIONS, Values, evaluate, symbols_in
from shardir.dialects.sizes.expr import Call, Expr, RealCall, Size, Symbolic, is_static
from shardir.dialects.sizes.intervals import always_at_most, bounds
from shardir.dialects.sizes.polynomials import add, exact_quotient, from_terms, multiply, terms_of
from shardir.support.caches import shape_cache

_MAX_POWER = 8


def arithmetic(function: str, a: Any, b: Any) -> Any:
    """A binary operator, with Python's meaning. At least one side is symbolic."""
    if isinstance(a, int | Expr) and isinstance(b, int | Expr):
        match function:
            case "add":
                return add(a, b)
            case "sub":
                return add(a, multiply(b, -1))
            case "mul":
                return multiply(a, b)
            case "floordiv":
                return floordiv(a, b)
            case "pow" if isinstance(b, int) and 0 <= b <= _MAX_POWER:
                return math.prod([a] * b)
            case _:
                pass
    if not isinstance(a, int | float | Symbolic) or not isinstance(b, int | float | Symbolic):
        return NotImplemented
    return (
        real("float", floor(real("div", a, b))) if function == "floordiv" else real(function, a, b)
    )


def real(function: str, *args: Any) -> Any:
    """One of `FUNCTIONS` whose result is a float: `real("sqrt", size)`."""
    return FUNCTIONS[function](*args) if is_static(args) else RealCall(function, *args)


def floor(value: Any) -> Size:
    if isinstance(value, RealCall) and value.function == "float":
        return floor(value.args[0])
    if isinstance(value, Expr):
        return value
    return Call("floor", value) if isinstance(value, Symbolic) else math.floor(value)


def minimum(a: Any, b: Any) -> Any:
    """Returns the smaller of two numbers, which may be symbolic."""
    if is_static((a, b)) or not (isinstance(a, Size) and isinstance(b, Size)):
        return real("min", a, b)
    return (
        a
        if always_at_most(a, b)
        else b
        if always_at_most(b, a)
        else Call("min", *sorted((a, b), key=repr))
    )


def maximum(a: Any, b: Any) -> Any:
    """Returns the larger of two numbers, which may be symbolic."""
    if is_static((a, b)) or not (isinstance(a, Size) and isinstance(b, Size)):
        return real("max", a, b)
    return (
        b
        if always_at_most(a, b)
        else a
        if always_at_most(b, a)
        else Call("max", *sorted((a, b), key=repr))
    )


def ceildiv(a: Size, b: Size) -> Size:
    """Returns `a / b`, rounded up."""
    return (a + b - 1) // b


@shape_cache
def floordiv(a: Size, b: Size) -> Size:
    """The two ways to spell a convolution's size, `(H - 1) // 2 + 1` and `(H + 1) // 2`, meet."""
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    if isinstance(b, Expr):
        return Call("floordiv", a, b)
    if b < 0:
        return floordiv(-a, -b)
    whole = from_terms({product: count // b for product, count in terms_of(a).items()})
    rest = terms_of(a - b * whole)
    common = math.gcd(b, *(count for product, count in rest.items() if product))
    if common > 1:
        return whole + from_terms(
            {product: count // common for product, count in rest.items()}
        ) // (b // common)
    return whole + _reduced_floordiv(from_terms(rest), b)


def _reduced_floordiv(a: Size, b: int) -> Size:
    for product, count in terms_of(a).items():
        inner = product[0] if len(product) == 1 and count == 1 else None
        if (
            isinstance(inner, Call)
            and inner.function == "floordiv"
            and isinstance(inner.args[1], int)
        ):
            dividend, divisor = inner.args
            return (dividend + divisor * (a - inner)) // (divisor * b)
    call = Call("floordiv", a, b)
    low, high = bounds(call)
    return int(low) if low == high else call


def chunk(size: Size, parts: int, index: Size) -> Size:
    """The length of one of the parts that `torch.chunk` cuts.

    The last ones may be short or empty.
    """
    if not isinstance(size, Expr) and not isinstance(index, Expr):
        return FUNCTIONS["chunk"](size, parts, index)
    even = exact_quotient(size, parts)
    return Call("chunk", size, parts, index) if even is None else even


def chunk_start(size: Size, parts: int, index: Size) -> Size:
    step = chunk(size, parts, 0)
    if type(step) is int and type(index) is int and type(size) is int:
        return min(index * step, size)
    return index * step if index in (0, 1) or step * parts == size else minimum(index * step, size)


SYMBOLIC_FUNCTIONS = {name: partial(real, name) for name in FUNCTIONS} | {
    "floordiv": operator.floordiv,
    "min": minimum,
    "max": maximum,
    "chunk": chunk,
    "floor": floor,
}
"""As `FUNCTIONS`, but their arguments may be symbolic."""


def substitute(value: Any, values: Values) -> Any:
    """As `evaluate`, but `values` may be symbolic, and may leave symbols out."""
    return evaluate(
        value,
        {symbol.name: symbol for symbol in symbols_in(value)} | dict(values),
        SYMBOLIC_FUNCTIONS,
    )
