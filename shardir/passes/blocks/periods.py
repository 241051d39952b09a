"""Finds the stretches of a sequence of blocks that repeat with some period."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

LONGEST_PERIOD = 12
FEWEST_SAVED = 2
"""How many blocks a stack must take out of the program to be worth its markers."""


class Stretch(NamedTuple):
    """`repeats` times `period` blocks, from the one at `start` on."""

    start: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats

    @property
    def saved(self) -> int:
        """How many blocks the first repeat stands for, beside its own."""
        return self.period * (self.repeats - 1)


def find_stretches(kinds: Sequence[Hashable], matrices: Sequence[int]) -> list[Stretch]:
    """Returns the stretches to fold, in order, given each block's kind and its count of matrices.

    A like block stays before and after each. The passes then see the values enter and leave the
    stack as they pass between two of its blocks, and can overlap work across that border. A repeat
    has two matrices at least, since those of a plain chain are split by column and by row in turn.
    """

    def within(low: int, high: int) -> list[Stretch]:
        found = (
            stretch
            for period in range(1, LONGEST_PERIOD + 1)
            for stretch in _periodic(kinds, low, high, period)
            if stretch.saved >= FEWEST_SAVED
            if sum(matrices[stretch.start : stretch.start + period]) >= 2
        )
        best = max(found, key=lambda stretch: stretch.saved, default=None)
        return [*within(low, best.start), best, *within(best.stop, high)] if best else []

    return within(0, len(kinds))


def _periodic(kinds: Sequence[Hashable], low: int, high: int, period: int) -> Iterator[Stretch]:
    """Yields the longest stretches with this period between `low` and `high`, less their ends."""
    for recurs, group in groupby(
        range(low, high - period), lambda i: kinds[i] == kinds[i + period]
    ):
        if recurs:
            indices = list(group)
            yield Stretch(indices[0] + 1, period, (len(indices) + period - 2) // period)
