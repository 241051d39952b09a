"""What the symbols' bounds prove about an expression."""

import math
from typing import Any

from shardir.dialects.sizes.division import common_atoms
from shardir.dialects.sizes.expr import (
    Call,
    Expr,
    Polynomial,
    Size,
    Symbol,
    Symbolic,
    SymbolicError,
)
from shardir.dialects.sizes.polynomials import exact_quotient, from_terms, terms_of
from shardir.support.caches import shape_cache

Interval = tuple[float, float]
"""Both ends are included. Each is an int or infinite."""

_ANY = (-math.inf, math.inf)
_MAX_CASES = 4
"""How many calls in one sum are looked into. Each may double the work."""


@shape_cache
def bounds(size: Any) -> Interval:
    """No value lies outside them, but they need not be tight."""
    match size:
        case Symbol():
            return size.min, math.inf if size.max is None else size.max
        case Call():
            return _call_bounds(size.function, *size.args)
        case Polynomial():
            found = [_sum_bounds(size), _factored_bounds(size), _bounds_by_cases(size)]
            return max(low for low, _ in found), min(high for _, high in found)
        case Symbolic():
            return _ANY
        case _:
            return size, size


def always_at_most(a: Size, b: Size) -> bool:
    """`a <= b`, or False where that cannot be proved."""
    return bounds(b - a)[0] >= 0


def is_less(a: Any, b: Any) -> bool:
    if isinstance(a, int | Expr) and isinstance(b, int | Expr):
        (lowest, highest) = bounds(a - b)
        limit = (0, 0)
    else:
        (lowest, highest) = bounds(a)
        limit = bounds(b)
    if highest < limit[0] or lowest >= limit[1]:
        return highest < limit[0]
    raise SymbolicError(f"whether {a} is less than {b}")


def _call_bounds(function: str, *args: Any) -> Interval:
    (low, high) = bounds(args[0])
    (other_low, other_high) = bounds(args[-1])
    match function:
        case "min":
            return min(low, other_low), min(high, other_high)
        case "max":
            return max(low, other_low), max(high, other_high)
        case "floordiv" if other_low > 0:
            lowest = _floordiv(low, other_low if low < 0 else other_high)
            return lowest, _floordiv(high, other_high if high < 0 else other_low)
        case "chunk":
            # Only the first chunk grows steadily with the size. It is the largest.
            return -_floordiv(-low, args[1]) if args[2] == 0 else 0, -_floordiv(-high, args[1])
        case _:
            return _ANY


def _floordiv(a: float, b: float) -> float:
    return a if math.isinf(a) else int(a // b)


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _sum_bounds(size: Size) -> Interval:
    low = high = 0
    for product, coefficient in terms_of(size).items():
        term = (coefficient, coefficient)
        for atom in product:
            term = _times(term, bounds(atom))
        low = low + term[0]
        high = high + term[1]
    return low, high


def _factored_bounds(size: Polynomial) -> Interval:
    """`B*S - B + 1` is positive, since it is `B * (S - 1) + 1`."""
    constant = terms_of(size).get((), 0)
    varying = size - constant
    if len(terms_of(varying)) == 1 or not (atoms := common_atoms(varying)):
        return _ANY
    common = from_terms({atoms: 1})
    low, high = _times(bounds(common), bounds(exact_quotient(varying, common)))
    return low + constant, high + constant


def _bounds_by_cases(size: Polynomial) -> Interval:
    """Looks into one call, whose arguments may cancel with the other terms, as in `S - min(S,
    8)`."""
    calls = [
        (term[0], count)
        for term, count in size.parts
        if len(term) == 1 and isinstance(term[0], Call)
    ]
    if not 0 < len(calls) <= _MAX_CASES or len(size.parts) == 1:
        return _ANY
    call, count = calls[0]
    rest = size - count * call
    if call.function in ("min", "max"):
        pick = min if (call.function == "min") == (count > 0) else max
        lows, highs = zip(*(bounds(rest + count * arg) for arg in call.args), strict=True)
        return pick(lows), pick(highs)
    if call.function == "floordiv" and isinstance(divisor := call.args[1], int) and divisor > 0:
        # divisor * call = dividend - remainder
        low, high = bounds(divisor * rest + count * call.args[0])
        least, most = _times((-count, -count), (0, divisor - 1))
        return -_floordiv(-(low + least), divisor), _floordiv(high + most, divisor)
    return _ANY
