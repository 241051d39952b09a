"""Conditions on sizes, under which a program is right."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from shardir.dialects.sizes.calls import substitute
from shardir.dialects.sizes.evaluation import Values, evaluate
from shardir.dialects.sizes.expr import Expr, Size
from shardir.dialects.sizes.intervals import bounds
from shardir.dialects.sizes.polynomials import terms_of

RELATIONS = {"eq": operator.eq, "ne": operator.ne, "ge": operator.ge}
_SIGNS = {"eq": "==", "ne": "!=", "ge": ">="}


class Guard(NamedTuple):
    """That `size` is equal to 0 (`eq`), differs from it (`ne`) or is at least 0 (`ge`)."""

    size: Expr
    relation: str

    def holds(self, values: Values) -> bool:
        return RELATIONS[self.relation](evaluate(self.size, values), 0)

    def __str__(self) -> str:
        return f"{self.size} {_SIGNS[self.relation]} 0"


class GuardedSizes:
    """Answers questions about sizes as they are in one step, and keeps the guards under which the
    answers hold.
    """

    def __init__(
        self, values: Values, fixed: Values | None = None, guards: dict[Guard, None] | None = None
    ) -> None:
        self.values = values
        self.fixed = fixed or {}
        self.guards = {} if guards is None else guards
        self._empty: dict[Size, bool] = {}

    def where(self, fixed: Values) -> "GuardedSizes":
        """For the same step, with more symbols, whose values are known."""
        return GuardedSizes(self.values, {**self.fixed, **fixed}, self.guards)

    def at_most(self, a: Size, b: Size) -> bool:
        slack = substitute(b - a, self.fixed) if self.fixed else b - a
        lowest, highest = bounds(slack)
        if lowest >= 0 or highest < 0:
            return lowest >= 0
        answer = evaluate(slack, self.values) >= 0
        self.guards[Guard(slack if answer else -slack - 1, "ge")] = None  # pyright: ignore[reportArgumentType]
        return answer

    def is_empty(self, size: Size) -> bool:
        if not isinstance(size, Expr):
            return size == 0
        if size not in self._empty:
            self._empty[size] = any(self.at_most(factor, 0) for factor in _factors(size))
        return self._empty[size]


def _factors(size: Expr) -> Sequence[Size]:
    """Of a size that is not negative.

    A guard for each of them serves all the products that they are in.
    """
    (product, count), *others = terms_of(size).items()
    return (
        product
        if not others and count > 0 and all(bounds(atom)[0] >= 0 for atom in product)
        else [size]
    )
