"""Finds the values that hold gradients, so that a report can tell them from activations."""

from collections.abc import Sequence

from xdsl.dialects.func import CallOp
from xdsl.ir import Block, BlockArgument, OpResult, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.convention import convention_of
from shardir.dialects.dist import collectives as ops
from shardir.dialects.module import body_ops, return_of
from shardir.dialects.optim import FusedUpdateOp
from shardir.passes.cost.programs import LocalProgram


def gradient_values(program: LocalProgram) -> set[SSAValue]:
    """Returns the values whose memory counts as gradients.

    They are the optimizer's gradients, and the values that those are views, sums, casts or reshards
    of, in any function.
    """
    updates = (op for op in body_ops(program.module) if isinstance(op, FusedUpdateOp))
    pending = [gradient for op in updates for _, gradient, *_ in op.rows]
    results = return_of(program.entry).operands
    positions = convention_of(program.module).gradient_positions(len(results))
    pending += [results[index] for index in positions]
    callers: dict[Block, list[CallOp]] = {}
    for call in (op for op in program.module.walk() if isinstance(op, CallOp)):
        callers.setdefault(program.callee(call).body.block, []).append(call)
    found: set[SSAValue] = set()
    while pending:
        value = pending.pop()
        if value in found:
            continue
        found.add(value)
        if isinstance(value, BlockArgument):
            pending += [call.operands[value.index] for call in callers.get(value.block, ())]
        elif isinstance(value, OpResult):
            pending += _earlier_forms(value, program)
    return found


def _earlier_forms(gradient: OpResult, program: LocalProgram) -> Sequence[SSAValue]:
    """Returns the values that held a gradient, or a term of it, before its op ran."""
    op = gradient.op
    if isinstance(op, CallOp):
        return [return_of(program.callee(op)).operands[gradient.index]]
    if isinstance(op, ops.CollectiveOp):
        return op.operands[gradient.index : gradient.index + 1]
    if op.name in ("aten.addmm", "dist.offload", "dist.fetch"):
        return op.operands[:1]
    if isinstance(op, AtenOp) and (op.definition.view or op.name in ("aten.to", "aten.add")):
        return op.operands
    return ()
