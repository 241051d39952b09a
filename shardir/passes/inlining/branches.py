"""Replaces each `scf.if` by the ops of both branches, and a choice between their results."""

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shardir.dialects.annotations import REPLICATED
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder, erase
from shardir.dialects.calls import SeedOp, YieldOp
from shardir.dialects.control_flow import ExtractOp
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.state import GivenOp, StateWrite
from shardir.dialects.dist.types import set_type, tensor_type
from shardir.dialects.module import refresh_signature


def pass_conditions_as_tensors(function: FuncOp) -> None:
    """Makes each argument of type `i1` a `tensor<i1>`, which is how a caller gives it."""
    for argument in function.args:
        if argument.type == i1:
            set_type(argument, tensor_type((), "i1"))


def flatten_branches(function: FuncOp) -> None:
    """Leaves the function with no `scf.if` and no `tensor.extract`."""
    for op in list(function.walk(region_first=True)):  # an inner branch before its outer one
        if isinstance(op, ExtractOp):
            erase(op, [op.tensor])
        elif isinstance(op, scf.IfOp):
            _flatten(op)
    refresh_signature(function)


def _flatten(op: scf.IfOp) -> None:
    b = Builder(op)
    taken, other = (_hoisted(op, index) for index in range(2))
    choices = zip(taken, other, op.result_types, strict=True)
    erase(op, [b.op("where", [op.cond, *sides], [type_])[0] for *sides, type_ in choices])


def _hoisted(branching: scf.IfOp, index: int) -> list[SSAValue]:
    """Moves the ops of one branch before the `scf.if`, and returns what the branch yields."""
    assert branching.parent is not None
    *ops, end = branching.regions[index].block.ops
    for op in ops:
        moves_generator = isinstance(op, AtenOp) and op.is_random and REPLICATED.get(op, False)
        if moves_generator or isinstance(op, StateWrite | GivenOp | YieldOp | SeedOp):
            raise error_at(
                op, f"{op.name} has an effect, so it cannot stand in a branch; move it outside"
            )
        op.detach()
        branching.parent.insert_op_before(op, branching)
    return list(end.operands)
