"""What `propagate` and `insert-reshards` do with `dist.constrain`."""

from collections.abc import Iterable

from xdsl.ir import Operation, SSAValue

from shardir.dialects.builder import Builder, erase
from shardir.dialects.constrain import ConstrainOp
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.collectives import crossed_axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.microbatches import is_split_by_microbatch, varies_by_microbatch
from shardir.dialects.dist.origin import Phase, error_at, phase_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import (
    is_tensor,
    layout_of,
    open_layout_of,
    set_type,
    tensor_of,
    with_layout,
)
from shardir.dialects.rules.assignment import Assignment, assignment_of


def constrained(op: ConstrainOp, operand: Layout, reduced: Layout) -> Assignment:
    """Returns how a constraint runs on an `operand` that is best `reduced` to that layout.

    A sum over the microbatches stays pending. So does a gradient's sum over the batch, which is
    reduced once, as its parameter needs it.
    """
    is_gradient = phase_of(op) == Phase.BACKWARD
    if is_gradient and not varies_by_microbatch(operand):
        reduced = _in_microbatches(reduced, op)
    layout = op.constraint_on(operand.mesh).nearest(reduced)
    if any(axis.is_microbatch for axis in crossed_axes(reduced, layout)):
        raise error_at(
            op,
            f"the constraint {op.arg('layout')!r} cannot be met, since going there from {reduced} "
            "would move rows between microbatches; make the rows divide evenly, or write '?' for them",
        )
    if operand.partial and operand.reduction == "sum" and op.rule.linear:
        layout = layout.with_partial(
            axis
            for axis in operand.partial
            if axis.is_microbatch or (is_gradient and axis.splits_batch)
            if axis not in layout.split_axes
        )
    assignment = assignment_of(op.rule, (layout,), (layout,))
    assert assignment, "an identity can run in any layout"
    return assignment


def _in_microbatches(gradient: Layout, op: ConstrainOp) -> Layout:
    """Returns a gradient's layout with the batch's rows, if it has those but no microbatches yet.

    That is so while it is only a broadcast of the loss's gradient.
    """
    assert op.parent is not None
    inputs = (tensor_of(value).layout for value in op.parent.args if is_tensor(value))
    batched = (layout.dims[0] for layout in inputs if layout and is_split_by_microbatch(layout))
    rows = next(batched, None)
    if rows is None or gradient.shape[:1] != (algebra.size_of(rows),):
        return gradient
    return gradient.without(algebra.axes_of(rows)).with_dim(0, rows)


def detach_open_layouts(op: Operation) -> None:
    """Moves each open layout that an op's results are written with to a constraint after it."""
    for result in op.results:
        if constraint := open_layout_of(result):
            _constrain_for_users(result, constraint.notation)
    if isinstance(op, ReshardOp):
        erase(op, op.operands)


def _constrain_for_users(result: SSAValue, notation: str) -> None:
    set_type(result, with_layout(result, None))
    op = Builder.after(result).insert(ConstrainOp.of(result, notation))
    result.replace_uses_with_if(op.result, lambda use: use.operation is not op)


def constraints_as_reshards(ops: Iterable[Operation]) -> list[Operation]:
    """Returns `ops`, with each constraint replaced by the reshard to the layout that it got."""
    return [_as_reshard(op) if op.name == ConstrainOp.name else op for op in ops]


def _as_reshard(op: Operation) -> ReshardOp:
    reshard = Builder(op).insert(ReshardOp.of(op.operands[0], layout_of(op.results[0])))
    reshard.result.name_hint = op.results[0].name_hint
    erase(op, reshard.results)
    return reshard
