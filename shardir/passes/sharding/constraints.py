"""What `propagate` and `insert-reshards` do with `dist.constrain`."""

from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.constrain import ConstrainOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import layout_of, open_layout_of, set_type, with_layout
from shardir.dialects.rules.assignment import Assignment, assignment_of


def constrained(op: ConstrainOp, operand: Layout, reduced: Layout) -> Assignment:
    """Returns how a constraint runs on an `operand` that is best `reduced` to that layout.

    A sum over the microbatches stays pending. So does a gradient's sum over the batch, which is
    reduced once, as its parameter needs it.
    """
    layout = op.constraint_on(operand.mesh).nearest(reduced)
    if operand.partial and operand.reduction == "sum" and op.rule.linear:
        is_gradient = phase_of(op) == Phase.BACKWARD
        layout = layout.with_partial(
            axis
            for axis in operand.partial
            if axis.is_microbatch or (is_gradient and axis.splits_batch)
            if axis not in layout.split_axes
        )
    assignment = assignment_of(op.rule, (layout,), (layout,))
    assert assignment, "an identity can run in any layout"
    return assignment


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


def constraints_to_reshards(block: Block) -> None:
    """Replaces each constraint by the reshard to the layout that `propagate` gave it."""
    for op in block.ops:
        if isinstance(op, ConstrainOp):
            reshard = Builder(op).insert(ReshardOp.of(op.input, layout_of(op.result)))
            reshard.result.name_hint = op.result.name_hint
            erase(op, reshard.results)
