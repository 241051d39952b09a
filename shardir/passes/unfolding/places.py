"""Decides when each op of a folded function runs, once its loops are written out.

`overlap` moves a layer's collectives into the time of its neighbours. In a folded program, the
gather that the stack's first layer prefetches thus stands before the loop, and the wait for its
last reduction after it. Such an op runs as far from its layer in every repeat: in the turn before
its own, or in the one after. Compilers know this as software pipelining.

All ranks must order their collectives alike, though their other ops differ. So the places are
decided on the program for all ranks, and `localize` writes them down as `dist.place` ops.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from xdsl.ir import Block, Operation

from shardir.dialects.blocks.repetition import Loop, Repetition
from shardir.dialects.blocks.stacks import PlaceOp, StackMarker
from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.collectives import AllGatherOp, WaitOp
from shardir.dialects.dist.origin import Phase, error_at, phase_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.offload import FetchOp
from shardir.passes.dataflow import consumers, producers


class Place(NamedTuple):
    """When an op runs. By default that is once, where it stands."""

    repeats: str | None = None
    """The stack in each of whose repeats it runs."""
    loop: int | None = None
    """The number, in the function, of the loop in whose turns it runs."""
    lag: int = 0
    """By how many turns it follows its repeat: -1, 0 or 1.

    An op that is not of the loop's stack runs in the first turn, or with a lag of 1 in the last.
    """
    time: int = 0
    """Orders the ops of a turn. Those with equal times stay in their order."""


def places_in(
    block: Block, repetition: Repetition, *, overlaps: bool = True
) -> dict[Operation, Place]:
    """Returns the place of each op. Without `overlaps`, no op joins a loop that it is outside."""
    ops = list(block.ops)
    if any(isinstance(op, PlaceOp) for op in ops):
        return dict(_written_places(ops, repetition))
    stacks = repetition.stack_of
    places = {op: Place(stacks[op].symbol if op in stacks else None) for op in ops}
    borders = {op for loop in repetition.loops for op in (loop.begin, loop.end)}

    def is_free(op: Operation) -> bool:
        return op not in borders and not isinstance(op, YieldOp)

    for number, loop in enumerate(repetition.loops):
        turn = _Turn(loop, repetition)
        is_update = phase_of(loop.begin) == Phase.UPDATE
        if overlaps and is_update:
            turn.delay_gathers()
        if overlaps and (loop.carries or is_update):
            before = takewhile(is_free, ops[: ops.index(loop.begin)][::-1])
            turn.take_late(list(takewhile(is_free, ops[ops.index(loop.end) + 1 :])))
            turn.take_early([op for op in before if places[op].loop is None])
            turn.delay_prefetches()
        for op, time in turn.slots().items():
            places[op] = Place(places[op].repeats, number, turn.lag(op), time)
    return places


def place_ops(block: Block) -> dict[Operation, PlaceOp]:
    """Returns the `dist.place` that must follow each op after which the place changes."""
    repetition = Repetition(block)
    places = places_in(block, repetition) if repetition.loops else {}
    pairs = pairwise(places.items())
    return {op: _place_op(new) for (op, old), (_, new) in pairs if new != old}


def _place_op(place: Place) -> PlaceOp:
    defaults = Place._field_defaults
    written = {name: item for name, item in place._asdict().items() if item != defaults[name]}
    return PlaceOp.build([], [], **written)


def _written_places(
    ops: Sequence[Operation], repetition: Repetition
) -> Iterator[tuple[Operation, Place]]:
    place = Place()
    for op in ops:
        if isinstance(op, PlaceOp):
            place = Place(*(op.arg(name, item) for name, item in Place._field_defaults.items()))
            is_known = place.repeats in (None, *repetition.stacks)
            if not is_known or place.loop not in (None, *range(len(repetition.loops))):
                raise error_at(op, "dist.place names a stack or a loop that its function lacks")
        else:
            yield op, place


class _Turn:
    """The ops that one loop runs in a turn, with their times, which count ops."""

    def __init__(self, loop: Loop, repetition: Repetition) -> None:
        self._loop = loop
        self._stack_of = repetition.stack_of
        self._lags = {op: 0 for op in loop.ops if self._is_repeated(op)}
        """The lag of each repeated op."""
        self._in_last_turn: set[Operation] = set()
        self._times: dict[Operation, float] = {}
        self._period = 0
        for op in loop.ops:
            self._times[op] = self._period
            self._period += _takes_time(op)

    def lag(self, op: Operation) -> int:
        return self._lags.get(op, int(op in self._in_last_turn))

    def slots(self) -> dict[Operation, int]:
        """Returns times that give the same order, and change only where an op from outside joins."""
        joins = sorted({self._times[op] for op, lag in self._lags.items() if lag})
        return {
            op: 2 * bisect_right(joins, time) - bool(self._lags.get(op))
            for op, time in self._times.items()
        }

    def take_late(self, after: Sequence[Operation]) -> None:
        """Adds what finishes a repeat's work after the loop. It waits for one turn at most."""
        outside = set(after)
        time = -0.5
        for op in after:
            sources = producers(op)
            others = [source for source in sources if source not in self._lags]
            is_ready = not any(source in outside or source in self._times for source in others)
            if self._is_repeated(op) and is_ready and len(others) < len(sources):
                late = (self._times[source] for source in sources if self._lags.get(source) == 1)
                self._times[op] = max([min(time, self._period), *late])
                self._lags[op] = 1
            time += _takes_time(op)

    def take_early(self, before: Sequence[Operation]) -> None:
        """Adds the gathers and fetches that start before the loop, given the ops there from last to first.

        Each starts one turn ahead of its use at most, and its operands come along.
        """
        time = self._period - 0.5
        for op in before:
            time -= _takes_time(op)
            users = consumers(op)
            if not self._is_repeated(op) or not all(user in self._lags for user in users):
                continue
            if early := [self._times[user] for user in users if self._lags[user] < 0]:
                self._times[op] = min(early)
            elif isinstance(op, AllGatherOp | FetchOp | WaitOp):
                needed = min((self._times[user] for user in users), default=0)
                self._times[op] = max(time, needed - 0.5)
            else:
                continue
            self._lags[op] = -1

    def delay_prefetches(self) -> None:
        """Leaves to the last turn the gathers in the loop that serve only what follows it."""
        for op in reversed(self._loop.ops):
            inside = [user for user in consumers(op) if user in self._times]
            is_wanted = op not in self._stack_of and (
                isinstance(op, AllGatherOp | FetchOp) or inside
            )
            if is_wanted and self._in_last_turn.issuperset(inside):
                self._in_last_turn.add(op)

    def delay_gathers(self) -> None:
        """Has the updated weights of each repeat travel while the next one is updated."""
        delayed: dict[Operation, None] = {}
        for op in self._lags:
            is_gather = isinstance(op, AllGatherOp) and op.is_async
            if is_gather or any(source in delayed for source in producers(op)):
                delayed[op] = None
        time = self._period
        for op in reversed(delayed):
            time = -0.5 if isinstance(op, AllGatherOp) else time
            self._lags[op] = 1
            self._times[op] = time

    def _is_repeated(self, op: Operation) -> bool:
        return self._stack_of.get(op) is self._loop.stack


def _takes_time(op: Operation) -> bool:
    return not isinstance(op, LoadOp | StackMarker)
