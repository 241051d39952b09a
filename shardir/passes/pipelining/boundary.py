"""Taking the axis `mb` off everything outside the loop, and marking where values enter and leave it."""

from dataclasses import replace

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import RuledOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.schedule import (
    is_partial_in_time,
    is_split_in_time,
    joinable,
    timeless,
    without_microbatch_axis,
)
from shardir.dialects.dist.types import is_tensor, layout_of, set_type, with_layout
from shardir.dialects.module import values_of
from shardir.dialects.rules.assignment import Assignment
from shardir.passes.localizing.dense import assignment_for


class Boundary:
    """Afterwards only the ops in `loop` have `mb` in their types, and the reshards in `entries` and `exits`."""

    def __init__(self, function: FuncOp, loop: set[Operation]) -> None:
        self.loop = loop
        self.entries: dict[SSAValue, Operation] = {}
        """Each microbatch's part, with the reshard that cuts it."""
        self.exits: dict[SSAValue, SSAValue] = {}
        """Each sum or concatenation, with the part that a microbatch gives to it."""
        self._crossed: dict[SSAValue, SSAValue] = {}
        self._was = {value: layout_of(value) for value in values_of(function) if _is_timed(layout_of(value))}
        ops = list(function.body.block.ops)
        outside = [op for op in ops if op not in loop and not self._was.keys().isdisjoint((*op.operands, *op.results))]
        runs = {op: _at_once(assignment_for(op)) for op in outside if isinstance(op, RuledOp)}
        for value in self._was:
            if value.owner not in loop:
                set_type(value, with_layout(value, timeless(layout_of(value))))
        for op in ops:
            op.operands = [self._cross(operand, op) for operand in op.operands]
            if isinstance(op, RuledOp) and op in runs:
                _refit(op, runs[op])
        for op in outside:
            if isinstance(op, ReshardOp) and op.operands[0].type == op.results[0].type:
                erase(op, op.operands)

    def _cross(self, value: SSAValue, user: Operation) -> SSAValue:
        if value not in self._was or (value.owner in self.loop) == (user in self.loop):
            return value
        if value not in self._crossed:
            self._crossed[value] = (self._enter if user in self.loop else self._leave)(value, Builder(user))
        return self._crossed[value]

    def _enter(self, value: SSAValue, builder: Builder) -> SSAValue:
        layout = self._was[value]
        part = builder.reshard(builder.reshard(value, timeless(layout)), _joinable(layout))
        self.entries[part] = builder.emitted[-1]
        return self._in_loop(part, layout, builder)

    def _leave(self, value: SSAValue, builder: Builder) -> SSAValue:
        part = self._in_loop(value, _joinable(self._was[value]), builder)
        whole = builder.reshard(part, timeless(layout_of(part)))
        self.exits[whole] = part
        return whole

    def _in_loop(self, value: SSAValue, layout: Layout, builder: Builder) -> SSAValue:
        if (moved := builder.reshard(value, layout)) is not value:
            self.loop.add(builder.emitted[-1])
        return moved


def _is_timed(layout: Layout) -> bool:
    return is_split_in_time(layout) or is_partial_in_time(layout)


def _joinable(layout: Layout) -> Layout:
    return layout.with_dims(map(joinable, layout.dims))


def _at_once(assignment: Assignment) -> Assignment:
    """The way to run an op on all microbatches together."""
    carried = tuple((axis, group) for axis, group in assignment.carried if axis.name != MICROBATCH_AXIS)
    return replace(assignment, splits=tuple(map(without_microbatch_axis, assignment.splits)), carried=carried)


def _refit(op: RuledOp, assignment: Assignment) -> None:
    layouts, builder = iter(assignment.operands), Builder(op)
    op.operands = [builder.reshard(value, next(layouts)) if is_tensor(value) else value for value in op.operands]
    for result, layout in zip(op.results, assignment.results, strict=True):
        set_type(result, with_layout(result, layout))
