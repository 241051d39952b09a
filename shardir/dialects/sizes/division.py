"""Divisors of sizes. A size divides another only if it does whatever the symbols are."""

import itertools
import math
from collections import Counter
from functools import reduce
from operator import and_

from shardir.dialects.sizes.expr import Expr, Size
from shardir.dialects.sizes.polynomials import exact_quotient, from_terms, terms_of
from shardir.support.caches import shape_cache


def divides(divisor: Size, size: Size) -> bool:
    """Returns whether `size` is known to be a multiple of `divisor`."""
    if type(divisor) is int and type(size) is int:
        return divisor != 0 and size % divisor == 0
    return exact_quotient(size, divisor) is not None


def gcd(*sizes: Size) -> Size:
    """Returns a common divisor.

    It may not be the greatest, since sums are not factored: `(S+1)*(S+2)` and `(S+1)*(S+3)` give 1.
    """
    return reduce(_gcd, sizes, 0)


def constant_factor(size: Size) -> int:
    """The largest int that divides a size: 4 for `8*S + 4`."""
    return math.gcd(*terms_of(size).values())


def divisors(size: Size) -> list[Size]:
    """From 1 up to the size itself. A sum counts as a prime."""
    constant = constant_factor(size)
    small = [d for d in range(1, math.isqrt(constant) + 1) if constant % d == 0]
    numbers = sorted({*small, *(constant // d for d in small)})
    if not isinstance(size, Expr):
        return numbers
    primes = _symbolic_factors(size)
    subsets = (
        subset
        for count in range(len(primes) + 1)
        for subset in itertools.combinations(primes, count)
    )
    return [math.prod(subset) * number for subset in dict.fromkeys(subsets) for number in numbers]


def common_atoms(size: Size) -> tuple[Expr, ...]:
    """Returns the factors of every term that are symbols, or opaque terms such as `S // 2`."""
    return tuple(reduce(and_, map(Counter, terms_of(size))).elements())


@shape_cache
def _symbolic_factors(size: Size) -> tuple[Size, ...]:
    atoms = common_atoms(size)
    rest = exact_quotient(size, from_terms({atoms: constant_factor(size)}))
    return atoms if rest in (1, -1, None) else (*atoms, rest)


@shape_cache
def _gcd(a: Size, b: Size) -> Size:
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return math.gcd(a, b)
    if a == 0 or b == 0:
        return a + b
    common = math.gcd(constant_factor(a), constant_factor(b))
    for factor in (*_symbolic_factors(a), *_symbolic_factors(b)):
        if divides(common * factor, a) and divides(common * factor, b):
            common *= factor
    return common
