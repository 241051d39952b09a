"""Finds where each activation has its examples and its positions.

A mark starts at a value of the batch, and spreads along the ops' lines, forwards and backwards. It
only names a dim, so no choice of marks can make a result wrong: `op_axes` checks for each op that
it really treats the marked indices on their own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Size, always_at_most
from shardir.passes.skipping.batch_values import BatchValues
from shardir.passes.skipping.lines import Line, Lines, Stretch
from shardir.passes.skipping.row_sets import Window
from shardir.passes.tiling.rows import neighbours, tensors_of


@dataclass(frozen=True)
class Positions:
    """The mark of a stretch that has the positions from `start` on, of examples of `length`."""

    length: Size
    start: Size
    sequence: SSAValue = field(compare=False)
    """Where the mark began. It tells an encoder's positions from a decoder's of the same length."""

    def window(self, stretch: Stretch) -> Window:
        return Window(self.length, self.start, stretch.size)


class Marks:
    """The marks of a step's activations. Weights and host values have none.

    In a batch of one example, no dim counts the examples, and only positions are marked.
    """

    def __init__(self, step: FuncOp, batch: Sequence[SSAValue], host: BatchValues) -> None:
        self.host = host
        self.lines = Lines()
        self.examples: dict[SSAValue, list[Stretch]] = {}
        """A value has several if it pairs every example with every other."""
        self.positions: dict[SSAValue, dict[Stretch, Positions]] = {}
        """Attention's scores have two: the queries and the keys."""
        self._weights = _weights_in(step)
        ops = [op for op in step.body.block.ops if isinstance(op, AtenOp)]
        if host.examples != 1:
            for value, stretch in self._starts(batch, ops, dim=0):
                if value not in self.examples:
                    self._spread_examples(value, stretch)
        for value, stretch in self._starts(batch, ops, dim=1):
            self._start_positions(value, stretch, may_join=True)
        for op in ops:  # sequences that the model makes itself, such as an image's patches
            if self._is_sequence(op.results[0]):
                self._start_positions(op.results[0], _whole(op.results[0], 1), may_join=False)

    def can_mark(self, value: SSAValue) -> bool:
        return value not in self._weights and value not in self.host

    def has_examples(self, value: SSAValue) -> bool:
        return self.can_mark(value) if self.host.examples == 1 else value in self.examples

    def _starts(
        self, batch: Sequence[SSAValue], ops: Sequence[AtenOp], dim: int
    ) -> Iterator[tuple[SSAValue, Stretch]]:
        """Yields the first activations that have this dim of the batch, with its place there."""
        in_host: dict[SSAValue, Stretch] = {}
        for value in batch:
            if not self._has_dim(value, dim):
                continue
            if value in self.host:
                in_host[value] = _whole(value, dim)
            elif dim == 0 or self._is_sequence(value):
                yield value, _whole(value, dim)
        for op in ops:
            known = ((i, in_host[value]) for i, value in enumerate(op.operands) if value in in_host)
            lines = [self.lines.through(op, index, stretch) for index, stretch in known]
            for index, result in enumerate(op.results, len(op.operands)):
                stretch = next(filter(None, (line.stretches[index] for line in lines)), None)
                if result not in self.host:
                    if stretch and self.can_mark(result):
                        yield result, stretch
                elif result in self.host.from_batch and self._has_dim(result, dim):
                    in_host[result] = _whole(result, dim)
                elif stretch:
                    in_host[result] = stretch

    def _has_dim(self, value: SSAValue, dim: int) -> bool:
        """Returns whether a value's shape starts with the examples, and has more than one there."""
        shape = tensor_of(value).shape
        return len(shape) > dim and shape[0] == self.host.examples and shape[dim] not in (0, 1)

    def _is_sequence(self, value: SSAValue) -> bool:
        """Returns whether a value looks like `[examples, positions, features]`."""
        is_plain = len(tensor_of(value).shape) == 3 and self._has_dim(value, 1)
        return is_plain and value in self.host.from_batch and self.can_mark(value)

    def _spread_examples(self, value: SSAValue, stretch: Stretch) -> None:
        pending = [(value, stretch)]
        while pending:
            value, stretch = pending.pop()
            own = self.examples.setdefault(value, [])
            if not any(map(stretch.overlaps, own)):
                own.append(stretch)
                pending += (found[:2] for found in self._next_to(value, stretch, may_slice=False))

    def _start_positions(self, value: SSAValue, stretch: Stretch, may_join: bool) -> None:
        """Marks a new sequence. Without `may_join`, it enters no value that has another."""
        if value in self.positions:
            return
        first = value
        pending = [(value, stretch, Positions(stretch.size, 0, first))]
        while pending:
            value, stretch, mark = pending.pop()
            own = self.positions.get(value, {})
            is_taken = any(map(stretch.overlaps, (*self.examples.get(value, ()), *own)))
            is_foreign = not may_join and any(each.sequence is not first for each in own.values())
            if is_taken or is_foreign or not self.has_examples(value):
                continue
            self.positions[value] = own | {stretch: mark}
            for other, there, shift in self._next_to(value, stretch, may_slice=True):
                moved = mark if shift == 0 else replace(mark, start=mark.start + shift)
                if there.size == stretch.size or _fits(moved, there) or _widens(other, value):
                    pending.append((other, there, moved))

    def _next_to(
        self, value: SSAValue, stretch: Stretch, may_slice: bool
    ) -> Iterator[tuple[SSAValue, Stretch, Size]]:
        """Yields the stretches that are one op away, each with how much later it starts."""
        for op, index in neighbours(value):
            if not isinstance(op, AtenOp) or phase_of(op) == Phase.UPDATE:
                continue
            line = self.lines.through(op, index, stretch, may_slice)
            for at, (other, there) in enumerate(zip(tensors_of(op), line.stretches, strict=True)):
                if at != index and there and self.can_mark(other):
                    yield other, there, shift_along(line, at) - shift_along(line, index)


def shift_along(line: Line, index: int) -> Size:
    """Returns the index along a line at which the op's tensor at `index` starts."""
    return line.slice.start if line.slice and line.slice.inner == index else 0


def _weights_in(step: FuncOp) -> set[SSAValue]:
    """Returns the values that are made from state alone, and not yet expanded over the batch."""
    weights: set[SSAValue] = set()
    for op in step.body.block.ops:
        is_derived = op.operands and op.name != "aten.expand" and weights.issuperset(op.operands)
        if is_derived or isinstance(op, LoadOp):
            weights.update(op.results)
    return weights


def _fits(mark: Positions, stretch: Stretch) -> bool:
    return always_at_most(0, mark.start) and not mark.window(stretch).overflows


def _widens(result: SSAValue, scores: SSAValue) -> bool:
    op = result.owner
    return isinstance(op, AtenOp) and op.name == "aten.cat" and op.operands[0] is scores


def _whole(value: SSAValue, dim: int) -> Stretch:
    return Stretch.whole(tensor_of(value).shape, dim)
