"""Keeps count of the work that a program's batches have skipped."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardir.backend.rows.balancing import Work

_MOST_OF_BUSIEST = 0.93
_MOST_OF_ALL = 0.8
"""The shares of the dense work that may remain, for packing to repay its indices and its copies."""


def repays_packing(work: Work) -> bool:
    """Returns whether a batch would take clearly less time if packed, or far less energy."""
    is_faster = work.packed_busiest < _MOST_OF_BUSIEST * work.dense_busiest
    return is_faster or work.packed < _MOST_OF_ALL * work.dense


@dataclass
class Savings:
    """The flops of the products in a session's steps so far, and what dense ones would have had."""

    steps: int = 0
    dense: float = 0
    done: float = 0
    of_example: float = 0
    """The share that the example batch would skip."""
    reasons: Sequence[str] = ()
    """What keeps the other rows, in the program that ran last."""

    def add(self, work: Work, is_packed: bool) -> None:
        self.steps += 1
        self.dense += work.dense
        self.done += min(work.packed, work.dense) if is_packed else work.dense

    def __str__(self) -> str:
        if self.steps:
            steps = "1 step" if self.steps == 1 else f"{self.steps} steps"
            share = f"{1 - self.done / self.dense:.0%} of the products' work in {steps}"
        else:
            share = f"{self.of_example:.0%} of the products' work on the example batch"
        return "; ".join([share, *self.reasons])
