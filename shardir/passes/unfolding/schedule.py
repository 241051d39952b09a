"""The order in which the ops of a folded function run, once its loops are written out.

`overlap` moves a layer's collectives into the time of its neighbours. In a folded program, the
gather that the stack's first layer prefetches thus stands before the loop, and the wait for its
last reduction after it. Such an op runs as far from the loop in every repeat: in the turn before
its own, or in the one after. Compilers know this as software pipelining.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from xdsl.ir import Block, Operation

from shardir.dialects.blocks.repetition import Loop, Repetition
from shardir.dialects.blocks.stacks import StackMarker, StackOp
from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.collectives import AllGatherOp, WaitOp
from shardir.dialects.dist.state import LoadOp
from shardir.passes.dataflow import consumers, producers


class Step(NamedTuple):
    """An op to run for one repeat, or with `repeat=None` an op that runs once."""

    op: Operation
    repeat: int | None = None


class Kernel:
    """What one loop runs in each of its turns. It has as many turns as its stack has repeats."""

    def __init__(self, loop: Loop, repetition: Repetition) -> None:
        self.loop = loop
        self.lag: dict[Operation, int] = {}
        """For each repeated op, by how many turns it follows its repeat: -1, 0 or 1."""
        self._repetition = repetition
        self._times: dict[Operation, float] = {}
        self._period = 0
        for op in loop.ops:
            self._times[op] = self._period
            self._period += _takes_time(op)
            if self._is_repeated(op):
                self.lag[op] = 0
        self._in_last_turn: set[Operation] = set()

    def take_in(self, before: Sequence[Operation], after: Sequence[Operation]) -> None:
        """Adds those of the ops before and after the loop that overlap with a neighbouring repeat."""
        self._take_late(after)
        self._take_early(before)
        for op in reversed(self.loop.ops):
            if op not in self.lag and self._is_prefetch(op):
                self._in_last_turn.add(op)

    @cached_property
    def ops(self) -> list[Operation]:
        """The ops of all turns, in the order that they have within one."""
        block = self.loop.begin.parent
        assert block is not None
        return sorted((op for op in block.ops if op in self._times), key=self._times.__getitem__)

    def turn(self, turn: int, count: int) -> list[Step]:
        """Returns the steps of one turn, of a loop over `count` repeats."""
        order = range(count)[:: -1 if self.loop.is_reversed else 1]
        steps = []
        for op in self.ops:
            if op not in self.lag:
                if turn == (count - 1 if op in self._in_last_turn else 0):
                    steps.append(Step(op))
            elif 0 <= turn - self.lag[op] < count:
                steps.append(Step(op, order[turn - self.lag[op]]))
        return steps

    def repeat_outside(self, op: Operation, count: int) -> int:
        """Returns the one repeat for which an op that lags runs where it stands."""
        is_first = (self.lag[op] < 0) != self.loop.is_reversed
        return 0 if is_first else count - 1

    def _take_late(self, after: Sequence[Operation]) -> None:
        """Adds what finishes a repeat's work. It may not wait longer than one turn."""
        later = set(after)
        time = 0
        for op in after:
            sources = producers(op)
            is_ready = all(
                source in self.lag or not (source in later or source in self._times)
                for source in sources
            )
            if self._is_repeated(op) and is_ready and any(source in self.lag for source in sources):
                self.lag[op] = 1
                self._times[op] = min(time, self._period)
            time += _takes_time(op)

    def _take_early(self, before: Sequence[Operation]) -> None:
        """Adds the gathers that start ahead of a repeat, by one turn at most, and their operands."""
        time = self._period
        for op in reversed(before):
            time -= _takes_time(op)
            users = consumers(op)
            feeds_early = any(self.lag.get(user) == -1 for user in users)
            is_wanted = isinstance(op, AllGatherOp | WaitOp) or feeds_early
            if self._is_repeated(op) and is_wanted and all(user in self.lag for user in users):
                self.lag[op] = -1
                self._times[op] = max(time, 0) - 0.5

    def _is_prefetch(self, op: Operation) -> bool:
        """Returns whether an op only prepares what follows the loop, so that it had better wait."""
        inside = [user for user in consumers(op) if user in self._times]
        if not self._in_last_turn.issuperset(inside):
            return False
        return isinstance(op, AllGatherOp) or bool(inside)

    def _is_repeated(self, op: Operation) -> bool:
        return self._repetition.stack_of.get(op) is self.loop.stack


def _takes_time(op: Operation) -> bool:
    return not isinstance(op, LoadOp | StackMarker)


def schedule(
    block: Block, repetition: Repetition, stack: StackOp, count: int, *, overlaps: bool
) -> Iterator[Step | Kernel]:
    """Yields the steps of a function in order, with a kernel in the place of each loop of `stack`.

    A repeated op outside the loops runs for all `count` repeats where it stands, unless `overlaps`
    lets a loop take it in.
    """
    ops = list(block.ops)
    kernels = {
        loop.begin: Kernel(loop, repetition) for loop in repetition.loops if loop.stack is stack
    }
    taken: dict[Operation, Kernel] = {}
    for kernel in kernels.values():
        if overlaps and kernel.loop.carries:
            before = _until_border(ops[: ops.index(kernel.loop.begin)][::-1], repetition)[::-1]
            after = _until_border(ops[ops.index(kernel.loop.end) + 1 :], repetition)
            kernel.take_in([op for op in before if op not in taken], after)
        taken |= dict.fromkeys([*kernel.loop.ops, kernel.loop.end, *kernel.lag], kernel)
    for op in ops:
        if op in kernels:
            yield kernels[op]
        elif op not in taken:
            is_repeated = repetition.stack_of.get(op) is stack
            yield from (Step(op, i) for i in range(count)) if is_repeated else [Step(op)]
        elif taken[op].lag.get(op):
            yield Step(op, taken[op].repeat_outside(op, count))


def _until_border(ops: Sequence[Operation], repetition: Repetition) -> list[Operation]:
    """Returns the ops before the first that belongs to another loop, or that is a pause."""
    borders = {op for loop in repetition.loops for op in (loop.begin, loop.end)}
    return list(takewhile(lambda op: op not in borders and not isinstance(op, YieldOp), ops))
