"""The calls that await their backward passes, and the activations that they keep until then."""

import weakref
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

from shardir.dialects.calls import YieldOp
from shardir.passes.cost import estimate
from shardir.passes.cost.heap import ACTIVATIONS, GATHERED
from shardir.runtime.executable import Executable
from shardir.session.autograd.invocation import Invocation


class Footprint(NamedTuple):
    """A program's predicted bytes: the most at once, and those that wait for its backward pass."""

    peak: int
    kept: int


_footprints = weakref.WeakKeyDictionary[Executable, Footprint]()


class PausedCalls:
    """Numbers the calls in the order in which they ran, which is the same on every rank."""

    def __init__(self) -> None:
        self.dropped = 0
        """How many calls have had to drop their activations."""
        self._numbers = count()
        self._calls: dict[int, tuple[weakref.ref[Invocation], int]] = {}
        """Each with the bytes that it keeps. Oldest first."""

    def add(self, invocation: Invocation) -> None:
        kept = footprint_of(invocation.executable).kept
        self._calls[next(self._numbers)] = weakref.ref(invocation), kept

    def waiting(self) -> list[int]:
        """Returns the numbers of the calls that still keep activations on this rank."""
        calls = ((number, reference()) for number, (reference, _) in self._calls.items())
        return [number for number, call in calls if call and call.keeps_activations]

    def forget_all_but(self, numbers: Iterable[int]) -> None:
        self._calls = {number: self._calls[number] for number in sorted(numbers)}

    def keep_at_most(self, room: int) -> None:
        """Has the oldest calls drop their activations, until the rest fit into `room` bytes."""
        kept = sum(size for _, size in self._calls.values())
        while self._calls and kept > room:
            kept -= self._drop_oldest()

    def drop_all(self) -> None:
        while self._calls:
            self._drop_oldest()

    def _drop_oldest(self) -> int:
        """Returns the bytes that this has freed."""
        reference, size = self._calls.pop(next(iter(self._calls)))
        self.dropped += 1
        if invocation := reference():
            invocation.drop_activations()
        return size


def footprint_of(executable: Executable) -> Footprint:
    """Returns what the cost model predicts for a program."""
    if executable not in _footprints:
        cost = estimate(executable.module)
        at_yield = (
            samples[-1][ACTIVATIONS] + samples[-1][GATHERED]
            for memory in cost.memories
            for op, samples in zip(memory.program.entry.body.block.ops, memory.usage, strict=False)
            if isinstance(op, YieldOp)
        )
        _footprints[executable] = Footprint(cost.peak_bytes, max(at_yield, default=0))
    return _footprints[executable]
