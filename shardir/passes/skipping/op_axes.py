"""Where one op's tensors have the examples and the positions, and how finely it can be packed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from xdsl.ir import Operation

from shardir.dialects.aten.attention_masks import REQUIRED_OPERANDS
from shardir.dialects.aten.maps import MapOp
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.passes.attention.bias_terms import fill_of
from shardir.passes.skipping.lines import Line, Stretch
from shardir.passes.skipping.marks import Marks, Positions, shift_along
from shardir.passes.skipping.row_sets import Window
from shardir.passes.tiling.rows import tensors_of


class Grain(Enum):
    """The smallest piece of the batch that an op can run on."""

    ROW = auto()
    EXAMPLE = auto()


@dataclass(frozen=True)
class PositionLine:
    """A line of an op along which its tensors have positions."""

    line: Line
    mark: Positions
    """That of the tensors on the line, or for a slice, of the larger one."""

    def __getitem__(self, index: int) -> Stretch | None:
        return self.line.stretches[index]

    def window_at(self, index: int) -> Window | None:
        """Returns the positions that the op's tensor at `index` has, if it is on the line."""
        stretch = self[index]
        start = self.mark.start + shift_along(self.line, index)
        return stretch and Window(self.mark.length, start, stretch.size)

    @property
    def window(self) -> Window:
        """The positions that the op works on."""
        if cut := self.line.slice:
            return Window(self.mark.length, self.mark.start + cut.start, cut.size)
        return self.mark.window(next(filter(None, self.line.stretches)))


@dataclass(frozen=True)
class OpAxes:
    """The lines of an op that treats each example on its own. Tensors are known by their index."""

    examples: Sequence[Stretch | None]
    positions: Sequence[PositionLine]
    grain: Grain

    def has_rows(self, index: int) -> bool:
        """Returns whether a tensor has its own part for each piece that the op can run on."""
        has_examples = self.examples[index] is not None or not any(self.examples)
        return has_examples and (self.grain is Grain.EXAMPLE or bool(self.positions[0][index]))


def axes_of(op: Operation, marks: Marks) -> OpAxes | None:
    """Returns an op's axes, or None if it has none or needs the whole batch at once."""
    if not isinstance(op, AtenOp) or phase_of(op) == Phase.UPDATE:
        return None
    if isinstance(op, MapOp):  # a manual region is written for the shards of the whole batch
        return None
    tensors = tensors_of(op)
    is_marked = any(value in marks.examples or value in marks.positions for value in tensors)
    if not is_marked or any(tensor_of(result).layout for result in op.results):
        return None
    examples = _examples(op, marks)
    if examples is None:
        return None
    axes = OpAxes(examples, _position_lines(op, marks), Grain.EXAMPLE)
    by_row = replace(axes, grain=Grain.ROW)
    if _works_by_row(op, axes) and _can_leave_out_fillers(op, by_row):
        return by_row
    return axes if _can_leave_out_fillers(op, axes) else None


def linear_sets(op: AtenOp, axes: OpAxes) -> list[frozenset[int]]:
    """Returns the sets of operands that have rows, and in which the op is linear."""
    if op.name == "aten.attention_backward":  # which its rule leaves out under dropout
        return [frozenset({0})]
    is_cast = op.name == "aten.to"
    if is_cast and not is_float(tensor_of(op.results[0]).dtype):
        return []
    # `where(mask, x, 0)` is linear in `x` alone.
    rowless = (index for index in range(len(op.operands)) if not axes.has_rows(index))
    zeros = {index for index in rowless if fill_of(op.operands[index]) == 0}
    sets = (operands - zeros for operands in op.rule.linear_but_for_casts)
    return [operands for operands in sets if operands and all(map(axes.has_rows, operands))]


def sums_rows(op: AtenOp, axes: OpAxes) -> bool:
    """Returns whether a result that is used is a sum over the op's rows."""
    return not all(map(axes.has_rows, _used_results(op)))


def _used_results(op: AtenOp) -> list[int]:
    numbered = enumerate(op.results, len(op.operands))
    return [index for index, result in numbered if result.first_use is not None]


def _examples(op: AtenOp, marks: Marks) -> Sequence[Stretch | None] | None:
    """Returns each tensor's stretch of examples, or None if the op mixes them."""
    tensors = tensors_of(op)
    if marks.host.examples == 1:
        return [None] * len(tensors)
    lines = {
        marks.lines.through(op, index, stretch)
        for index, value in enumerate(tensors)
        for stretch in marks.examples.get(value, ())
    }
    if len(lines) != 1:
        return None
    (line,) = lines
    for index, (value, stretch) in enumerate(zip(tensors, line.stretches, strict=True)):
        must_be_marked = value in marks.examples or (stretch and index >= len(op.operands))
        if must_be_marked and marks.examples.get(value) != [stretch]:
            return None
    return line.stretches if line.is_independent else None


def _position_lines(op: AtenOp, marks: Marks) -> list[PositionLine]:
    found: dict[Line, Positions] = {}
    for index, value in enumerate(tensors_of(op)):
        for stretch, mark in marks.positions.get(value, {}).items():
            line = marks.lines.through(op, index, stretch, may_slice=True)
            if line not in found:
                shift = shift_along(line, index)
                found[line] = mark if shift == 0 else replace(mark, start=mark.start - shift)
    return [_checked(op, PositionLine(line, mark), marks) for line, mark in found.items()]


def _checked(op: AtenOp, along: PositionLine, marks: Marks) -> PositionLine:
    """Returns the line as one that mixes positions, if its tensors disagree on which they are."""
    mixing = replace(along, line=along.line._replace(is_independent=False))
    if along.line.slice and along.window.overflows:
        return mixing
    for index, value in enumerate(tensors_of(op)):
        stretch = along[index]
        if stretch and marks.has_examples(value):
            mark = marks.positions.get(value, {}).get(stretch)
            if mark is None or mark.window(stretch) != along.window_at(index):
                return mixing
    return along


def _works_by_row(op: AtenOp, axes: OpAxes) -> bool:
    if op.name in REQUIRED_OPERANDS or len(axes.positions) != 1:
        return False
    (along,) = axes.positions
    line = along.line
    if not line.is_independent or (line.slice and not all(line.stretches)):
        return False
    windows = map(along.window_at, range(len(line.stretches)))
    if any(window and window.overflows for window in windows):
        return False
    if not any(axes.examples):
        return True
    for index in _used_results(op):
        if bool(axes.examples[index]) != bool(along[index]):
            return False
    if not any(axes.examples[index] and not along[index] for index in range(len(op.operands))):
        return True
    # An operand with one value for each example needs a dim of size 1 to put the rows in.
    stretch = along[len(op.operands)]
    is_whole_dim = stretch and stretch == Stretch.whole(tensor_of(op.results[0]).shape, stretch.dim)
    return bool(is_whole_dim) and (op.is_pointwise or op.name == "aten.expand")


def _can_leave_out_fillers(op: AtenOp, axes: OpAxes) -> bool:
    """Returns whether zeros in some operands would keep a filler out of the op's sums."""
    return not sums_rows(op, axes) or bool(linear_sets(op, axes))
