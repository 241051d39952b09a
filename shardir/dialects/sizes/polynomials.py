"""The normal form of sizes: a sum of terms, each a coefficient times a sorted product of symbols
and calls.
"""

from collections import Counter
from collections.abc import Mapping

from shardir.dialects.sizes.expr import Expr, Polynomial, Size
from shardir.support.caches import shape_cache

Product = tuple[Expr, ...]
Terms = Mapping[Product, int]


def terms_of(size: Size) -> dict[Product, int]:
    """Highest degree first. The constant's product is `()`."""
    if isinstance(size, Polynomial):
        return dict(size.parts)
    if isinstance(size, Expr):
        return {(size,): 1}
    return {(): size} if size else {}


def from_terms(terms: Terms) -> Size:
    ordered = sorted(
        ((product, count) for product, count in terms.items() if count), key=_term_order
    )
    match ordered:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
        case _:
            return Polynomial(*ordered)


@shape_cache
def add(a: Size, b: Size) -> Size:
    total = Counter(terms_of(a))
    total.update(terms_of(b))
    return from_terms(total)


@shape_cache
def multiply(a: Size, b: Size) -> Size:
    total = Counter[Product]()
    for left, m in terms_of(a).items():
        for right, n in terms_of(b).items():
            total[tuple(sorted(left + right, key=repr))] += m * n
    return from_terms(total)


@shape_cache
def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b` if that is a polynomial, by long division."""
    if b == 0:
        return None
    quotient: Size = 0
    divisor, count = next(iter(terms_of(b).items()))
    while a != 0:
        leading, coefficient = next(iter(terms_of(a).items()))
        if coefficient % count or not Counter(divisor) <= Counter(leading):
            return None
        term = from_terms(
            {tuple((Counter(leading) - Counter(divisor)).elements()): coefficient // count}
        )
        quotient = quotient + term
        a = a - term * b
    return quotient


def _term_order(term: tuple[Product, int]) -> tuple[int, list[str]]:
    """Graded lexicographic order, which long division needs."""
    return -len(term[0]), [repr(atom) for atom in term[0]]
