"""Marks where values enter and leave the loop over microbatches.

Until now the axis `mb` is in the types of the whole step. Ops outside the loop run once, on the
whole batch, so they lose it. A reshard then stands on each edge between the two sides.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import RuledOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.microbatches import (
    across_microbatches,
    is_accumulated,
    is_split_by_microbatch,
    joinable,
    without_microbatch_axis,
)
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import is_tensor, layout_of, set_type, with_layout
from shardir.dialects.module import values_of
from shardir.dialects.rules.assignment import Assignment
from shardir.dialects.rules.op import assignment_for


class Boundary(NamedTuple):
    """The ops of one loop over microbatches, and the values that cross its edge."""

    loop: set[Operation]
    """The ops that run for each microbatch."""
    entries: dict[SSAValue, Operation]
    """Each value that enters as one microbatch's part, with the reshard that cuts it out."""
    exits: dict[SSAValue, SSAValue]
    """Each sum or concatenation over the microbatches, with what one of them contributes."""

    def outside(self, value: SSAValue) -> SSAValue:
        """Returns the whole batch's value for one that the loop reads."""
        return self.entries[value].operands[0] if value in self.entries else value


def mark_boundaries(function: FuncOp, loops: Sequence[set[Operation]]) -> list[Boundary]:
    """Inserts the reshards into and out of each loop, and returns the loops' boundaries.

    Afterwards `mb` is only in the types of the loops' ops and of those reshards. No loop may read
    another's values directly.
    """
    inside = set[Operation]().union(*loops)
    ops = list(function.body.block.ops)
    layouts = {value: layout_of(value) for value in values_of(function)}
    with_mb = {value: layout for value, layout in layouts.items() if _has_microbatch_axis(layout)}
    outside = [
        op
        for op in ops
        if op not in inside and not with_mb.keys().isdisjoint((*op.operands, *op.results))
    ]
    # An op's assignment is read from its types, so this must come before they change.
    assignments = {
        op: _for_whole_batch(assignment_for(op)) for op in outside if isinstance(op, RuledOp)
    }
    for value, layout in with_mb.items():
        if value.owner not in inside:
            set_type(value, with_layout(value, across_microbatches(layout)))

    markers = [_BoundaryMarker(loop, with_mb) for loop in loops]
    for op in ops:
        for marker in markers:
            op.operands = [marker.operand_for(op, operand) for operand in op.operands]
        if isinstance(op, RuledOp) and op in assignments:
            _refit(op, assignments[op])
    for op in outside:
        if isinstance(op, ReshardOp) and op.operands[0].type == op.results[0].type:
            erase(op, op.operands)
    return [marker.boundary for marker in markers]


class _BoundaryMarker:
    """Inserts the reshards that take a value into the loop or out of it, once for each value."""

    def __init__(self, loop: set[Operation], layouts_in_loop: dict[SSAValue, Layout]) -> None:
        self.boundary = Boundary(loop, entries={}, exits={})
        self._layouts = layouts_in_loop
        self._crossed: dict[SSAValue, SSAValue] = {}

    def operand_for(self, user: Operation, value: SSAValue) -> SSAValue:
        """Returns what `user` must read for `value`, which differs if the edge lies between."""
        loop = self.boundary.loop
        if value not in self._layouts or (value.owner in loop) == (user in loop):
            return value
        if value not in self._crossed:
            cross = self._enter if user in loop else self._leave
            self._crossed[value] = cross(value, Builder(user))
        return self._crossed[value]

    def _enter(self, value: SSAValue, builder: Builder) -> SSAValue:
        layout = self._layouts[value]
        batch = builder.reshard(value, across_microbatches(layout))
        part = builder.reshard(batch, _joinable(layout))
        self.boundary.entries[part] = builder.emitted[-1]
        return self._reshard_in_loop(part, layout, builder)

    def _leave(self, value: SSAValue, builder: Builder) -> SSAValue:
        part = self._reshard_in_loop(value, _joinable(self._layouts[value]), builder)
        batch = builder.reshard(part, across_microbatches(layout_of(part)))
        self.boundary.exits[batch] = part
        return batch

    def _reshard_in_loop(self, value: SSAValue, layout: Layout, builder: Builder) -> SSAValue:
        resharded = builder.reshard(value, layout)
        if resharded is not value:
            self.boundary.loop.add(builder.emitted[-1])
        return resharded


def _has_microbatch_axis(layout: Layout) -> bool:
    return is_split_by_microbatch(layout) or is_accumulated(layout)


def _joinable(layout: Layout) -> Layout:
    """Returns `layout` without the splits that keep microbatches from lying back to back."""
    return layout.with_dims(map(joinable, layout.dims))


def _for_whole_batch(assignment: Assignment) -> Assignment:
    """Returns the way to run an op on all microbatches together."""
    carried = tuple(
        (axis, group) for axis, group in assignment.carried if axis.name != MICROBATCH_AXIS
    )
    return replace(
        assignment, splits=tuple(map(without_microbatch_axis, assignment.splits)), carried=carried
    )


def _refit(op: RuledOp, assignment: Assignment) -> None:
    """Reshards the operands and retypes the results, so that the op runs as `assignment` says."""
    layouts = iter(assignment.operands)
    builder = Builder(op)
    op.operands = [
        builder.reshard(value, next(layouts)) if is_tensor(value) else value
        for value in op.operands
    ]
    for result, layout in zip(op.results, assignment.results, strict=True):
        set_type(result, with_layout(result, layout))
