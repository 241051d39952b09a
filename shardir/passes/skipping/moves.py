"""Takes a value from the space that it was computed in to the one in which an op reads it.

| From | To | The move |
| --- | --- | --- |
| values, or unshared sums | values, or unshared sums | gathers, and zeroes what was not computed |
| anything | shared sums | makes unshared sums, and scatters those |
| shared sums | other sums | scatters |
| anything | the dense tensor | makes unshared sums, and scatters those over all parts |

If examples stay in their parts, a dense tensor counts as lying in the space of every example, so
that the last row never applies and no move communicates.
"""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Size
from shardir.passes.attention.bias_terms import fill_of
from shardir.passes.skipping.frames import Extent, Frame, viewed
from shardir.passes.skipping.lines import Stretch
from shardir.passes.skipping.plan_builder import EVERY_EXAMPLE, PlanBuilder
from shardir.passes.skipping.row_sets import EVERYTHING, RowSet, Window
from shardir.passes.skipping.sites import Space


class Held(NamedTuple):
    """The form that a value of the dense program has in the packed one."""

    value: SSAValue
    space: Space | None
    """None for the whole tensor, as it was."""
    is_sum: bool = False


class Reading(NamedTuple):
    """Where a reader finds the rows in a dense value.

    Positions without a window are a dim of size 1, along which the value is broadcast.
    """

    examples: Stretch | None
    positions: Stretch | None
    window: Window | None

    @property
    def by_example(self) -> "Reading":
        return Reading(self.examples, None, None)


class Moves:
    """Knows how each value is held, and emits each move of it once."""

    def __init__(self, plan: PlanBuilder) -> None:
        self._plan = plan
        self._host = plan.host
        self._parts = plan.parts.count
        self.held: dict[SSAValue, Held] = {}
        self._moved: dict[tuple[SSAValue, Reading, Space | None, bool], SSAValue] = {}

    def extent(self, space: Space | None, reading: Reading) -> Extent:
        """Returns the sizes of the examples and the positions of a tensor in a space."""
        positions = reading.positions.size if reading.positions else 1
        if space is None:
            return Extent(reading.examples.size if reading.examples else 1, positions)
        slots = self._parts * self._plan.count(space)
        return Extent(slots, positions) if space.length is None else Extent(1, slots)

    def provide(
        self, b: AtenBuilder, value: SSAValue, reading: Reading, to: Space | None, is_sum: bool
    ) -> SSAValue:
        """Returns a value of the dense program in a space, as values or as sums."""
        key = value, reading, to, is_sum
        if fill_of(value) is not None and to is not None and (not is_sum or fill_of(value) == 0):
            return self._filled(b, value, reading, to)
        if key not in self._moved:
            self._moved[key] = self._move(b, value, reading, to, is_sum)
        return self._moved[key]

    def _filled(self, b: AtenBuilder, value: SSAValue, reading: Reading, to: Space) -> SSAValue:
        shape = _frame(value, reading).shape(self.extent(to, reading))
        return b.aten("full", shape=shape, dtype=tensor_of(value).dtype, fill_value=fill_of(value))

    def _held(self, b: AtenBuilder, value: SSAValue, reading: Reading, to: Space | None) -> Held:
        if value in self.held:
            return self.held[value]
        if fill_of(value) is not None and to is not None:
            return Held(self._filled(b, value, reading, to.unshared), to.unshared)
        return Held(value, self._dense_space(reading))

    def _dense_space(self, reading: Reading) -> Space | None:
        """Returns the space that a whole tensor is in as it stands, if its examples do not move."""
        stays = reading.examples and not self._plan.parts.examples_move
        return EVERY_EXAMPLE if stays else None

    def _move(
        self, b: AtenBuilder, value: SSAValue, reading: Reading, to: Space | None, is_sum: bool
    ) -> SSAValue:
        held = self._held(b, value, reading, to)
        to = to or self._dense_space(reading)
        if held.space == to and (held.is_sum or not is_sum or self._has_no_fillers(to)):
            return held.value
        if not _has_positions(held.space) and not _has_positions(to):
            reading = reading.by_example
        is_shared_sum = held.is_sum and held.space is not None and held.space.is_shared
        if to is None or is_shared_sum or (is_sum and to.is_shared):
            return self._scattered(b, value, held, reading, to)
        return self._gathered(b, value, held, reading, to, is_sum)

    def _has_no_fillers(self, space: Space | None) -> bool:
        return space == EVERY_EXAMPLE and not self._plan.parts.examples_move

    def _gathered(
        self, b: AtenBuilder, value: SSAValue, held: Held, reading: Reading, to: Space, is_sum: bool
    ) -> SSAValue:
        """Gives each slot the value of its row, which is zero if that was not computed."""
        index, is_absent = self._lookup(held.space, to, reading, keeps_fillers=not is_sum)
        rows = self._as_rows(b, value, held, reading)
        if held.space != to:
            shape = (*tensor_of(index).shape, *tensor_of(rows).shape[2:])
            index = self._argument(index, to, reading)
            rows = b.aten("take_rows", rows, index, shape=shape, dtype=tensor_of(rows).dtype)
        if is_sum or not to.rows <= _rows_of(held.space):
            rows = _zeroed(b, rows, self._argument(is_absent, to, reading))
        return _frame(value, reading).rows_back(b, rows, self.extent(to, reading))

    def _scattered(
        self, b: AtenBuilder, value: SSAValue, held: Held, reading: Reading, to: Space | None
    ) -> SSAValue:
        """Adds each slot to the slot of its row, or to its place in the whole tensor."""
        if held.space is None or not held.is_sum or (to and not _has_positions(held.space)):
            each_row = (to or held.space or EVERY_EXAMPLE).unshared
            held = Held(self.provide(b, value, reading, each_row, True), each_row, True)
        assert held.space is not None
        index, is_absent = self._lookup(to, held.space, reading, keeps_fillers=False)
        rows = self._as_rows(b, value, held, reading)
        if not held.space.rows <= _rows_of(to):
            rows = _zeroed(b, rows, self._argument(is_absent, held.space, reading))
        extent = self.extent(to, reading)
        shape = (*self._rows_shape(to, extent), *tensor_of(rows).shape[2:])
        dtype = tensor_of(rows).dtype
        if dtype == "i1":  # which has no partial sums
            rows = b.aten("to", rows, dtype="i32")
        index = self._argument(index, held.space, reading)
        rows = b.aten("sum_rows", rows, index, shape=shape, dtype=tensor_of(rows).dtype)
        if dtype == "i1":
            rows = b.aten("to", rows, dtype=dtype)
        return _frame(value, reading).rows_back(b, rows, extent)

    def _as_rows(self, b: AtenBuilder, value: SSAValue, held: Held, reading: Reading) -> SSAValue:
        """Emits a held value as `[parts, slots, *features]`."""
        extent = self.extent(held.space, reading)
        rows = self._rows_shape(held.space, extent)
        return _frame(value, reading).rows_first(b, held.value, extent, rows)

    def _rows_shape(self, space: Space | None, extent: Extent) -> tuple[int, Size]:
        parts = 1 if space is None else self._parts
        return parts, extent.examples * extent.positions // parts

    def _lookup(
        self, inside: Space | None, of: Space, reading: Reading, keeps_fillers: bool
    ) -> Sequence[SSAValue]:
        """Returns the plan's index `inside` one space for each slot `of` another, and its gaps."""
        source, length = self._source(of, reading)
        shape = tensor_of(source).shape
        operands = [self._table(inside, reading), source]
        types = [(shape, "i64"), (shape, "i1")]
        return self._host.emit(
            "lookup", operands, types, length=length, keeps_fillers=keeps_fillers
        )

    def _source(self, space: Space, reading: Reading) -> tuple[SSAValue, Size]:
        """Returns the row of each slot, and the length of examples by which rows are numbered."""
        source, _ = self._plan.packed(space)
        if space.length is not None or reading.window is None:
            return source, self._host.grid(space.length)[1]
        length, start, size = reading.window
        shape = self._parts, self._plan.count(space) * size
        args = {"length": length, "start": start, "size": size}
        return self._host.emit("spread", [source], [(shape, "i64")], **args)[0], length

    def _table(self, space: Space | None, reading: Reading) -> SSAValue:
        """Returns the slot of each row."""
        slots = [self._plan.packed(space)[1]] if space else []
        if space and (space.length is not None or reading.window is None):
            return slots[0]
        length, start, size = reading.window or (None, 0, 1)
        args = {"by_example": reading.examples is not None, "start": start, "size": size}
        return self._host.emit("grid", slots, [(self._host.grid(length), "i64")], **args)[0]

    def _argument(self, result: SSAValue, space: Space, reading: Reading) -> SSAValue:
        return self._plan.argument(result, space, None if _has_positions(space) else reading.window)


def _frame(value: SSAValue, reading: Reading) -> Frame:
    return Frame.of(tensor_of(value).shape, reading.examples, reading.positions)


def _has_positions(space: Space | None) -> bool:
    return space is not None and space.length is not None


def _rows_of(space: Space | None) -> RowSet:
    return EVERYTHING if space is None else space.rows


def _zeroed(b: AtenBuilder, rows: SSAValue, where: SSAValue) -> SSAValue:
    features = len(tensor_of(rows).shape) - 2
    return b.masked_fill(rows, viewed(b, where, tensor_of(where).shape + (1,) * features), 0)
