"""A quick model of one stage's memory, which knows when each value lives.

Dropping or shrinking a value updates the peak without a compile.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from xdsl.ir import Block, Operation, OpResult, SSAValue

from shardir.dialects.blocks.repetition import Repetition
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.dist.microbatches import is_accumulated
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import layout_of, tensor_of
from shardir.dialects.optim import UpdateOp
from shardir.passes.sharding.views import is_view


@dataclass(eq=False)
class Life:
    """When the memory of a value and its views is in use. Times are positions in the block."""

    value: OpResult
    bytes: float
    born: int
    last_use: int
    """For a forward value, uses in the backward pass do not count here, but in `needed`."""
    needed: tuple[int, int] | None = None
    """The first and the last use of a forward value in the backward pass."""
    is_dropped: bool = False
    is_offloaded: bool = False
    """Whether a dropped value comes back from the host, and so needs no operands."""
    repeats: int = 1
    """For how many layers of a stack it stands."""

    @property
    def is_kept(self) -> bool:
        """Whether the value stays in memory from the forward pass to the backward pass."""
        return self.needed is not None and not self.is_dropped

    def spans(self) -> list[tuple[int, int]]:
        """Returns the first and the last position of each stretch during which it is in memory."""
        if self.needed is None:
            return [(self.born, self.last_use)]
        if self.is_dropped and self.last_use < self.needed[0]:
            return [(self.born, self.last_use), self.needed]
        return [(self.born, max(self.last_use, self.needed[1]))]


class Lives:
    """The lives of a block's values on the rank at `coords`, and the peak that they add up to.

    `in_flight` microbatches have run forward and not yet backward, so as many copies of each kept
    value exist. A value of a stack exists once inside a loop, and for every repeat between loops.
    What the loops hold in between shows at the layers before and after the stack.
    """

    def __init__(self, block: Block, coords: Coords, in_flight: int) -> None:
        self.in_flight = in_flight
        self.of: dict[SSAValue, Life] = {}
        """Each value's life.

        A view has its base's. State, inputs and other stages' values have none.
        """
        self._live = np.zeros(len(block.ops))  # the bytes of one microbatch at each position
        self._kept = 0.0  # the bytes that each other microbatch in flight holds
        self.repetition = Repetition(block)
        positions = {op: position for position, op in enumerate(block.ops)}
        self._loop_around = {
            positions[op]: (positions[loop.begin], positions[loop.end])
            for loop in self.repetition.loops
            for op in loop.ops
        }
        for op, position in positions.items():
            self._note_uses(op, position)
            if is_view(op):
                self.of.update(zip(op.results, self.operands_of(op), strict=False))
            elif not isinstance(op, LoadOp | UpdateOp):
                for result in op.results:
                    layout = layout_of(result)
                    if layout.holds(coords) and not is_accumulated(layout):
                        size = tensor_of(result).max_bytes
                        self.of[result] = Life(
                            result, size, position, position, repeats=self.repetition.count(op)
                        )
        self.all = list(dict.fromkeys(self.of.values()))
        for life in self.all:
            self._count(life, 1)

    @property
    def peak(self) -> float:
        return float(self._live.max(initial=0)) + (self.in_flight - 1) * self._kept

    @property
    def fullest(self) -> int:
        """The position of the peak."""
        return int(self._live.argmax())

    def copies_at(self, life: Life, position: int) -> int:
        """Returns how many copies of a value one microbatch holds at a position."""
        return sum(copies for start, end, copies in self._held(life) if start <= position <= end)

    def operands_of(self, op: Operation) -> list[Life]:
        return [self.of[value] for value in op.operands if value in self.of]

    def drop(self, lives: Iterable[Life], first: Life) -> None:
        """Has the backward pass make `first` again, and the other `lives`, which lead up to it.

        Their operands are then needed where `first` is.
        """
        for life in lives:
            with self._changing(life):
                life.is_dropped = True
        pending = [first]
        while pending:
            life = pending.pop()
            assert life.needed is not None
            at = life.needed[0]
            for operand in self.operands_of(life.value.op):
                is_earlier = operand.needed is None or at < operand.needed[0]
                with self._changing(operand):
                    operand.needed = _widened(operand.needed, at)
                if operand.is_dropped and not operand.is_offloaded and is_earlier:
                    pending.append(operand)

    def offload(self, life: Life) -> None:
        """Has a value rest on the host until the backward pass needs it."""
        with self._changing(life):
            life.is_dropped = life.is_offloaded = True

    def shrink(self, life: Life, factor: float) -> None:
        with self._changing(life):
            life.bytes *= factor

    @contextmanager
    def _changing(self, life: Life) -> Generator[None]:
        """Keeps the totals right while the block edits a life."""
        self._count(life, -1)
        yield
        self._count(life, 1)

    def _count(self, life: Life, sign: int) -> None:
        for start, end, copies in self._held(life):
            self._live[start : end + 1] += sign * life.bytes * copies
        self._kept += sign * life.bytes * life.is_kept * life.repeats

    def _held(self, life: Life) -> Iterator[tuple[int, int, int]]:
        """Yields stretches of positions, each with the copies that it adds."""
        for start, end in life.spans():
            yield start, end, 1
            if life.repeats > 1:
                _, made = self._loop_around.get(start, (start, start))
                used, _ = self._loop_around.get(end, (end, end))
                yield made, used, life.repeats - 1

    def _note_uses(self, op: Operation, position: int) -> None:
        for life in self.operands_of(op):
            if phase_of(op) == Phase.BACKWARD and phase_of(life.value.op) == Phase.FORWARD:
                life.needed = _widened(life.needed, position)
            else:
                life.last_use = position


def _widened(span: tuple[int, int] | None, position: int) -> tuple[int, int]:
    """Returns the smallest span that holds both `span` and `position`."""
    return (min(span[0], position), max(span[1], position)) if span else (position, position)
