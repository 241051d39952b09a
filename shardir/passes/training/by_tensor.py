"""Making chosen forward values again in the backward phase, each right before it is first needed."""

from collections.abc import Collection, Container, Sequence

from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.annotations import REPLICATED, SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import erase
from shardir.dialects.dist.collectives import are_apart
from shardir.dialects.dist.origin import Phase, origin_of, phase_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import tensor_of
from shardir.passes.dead_code import erase_dead_ops
from shardir.passes.sharding.views import is_view
from shardir.passes.training.regather import is_gather, repeated


def is_repeatable(op: Operation) -> bool:
    """Whether a second run gives the same result on the same ranks. A random op needs a `site` for that."""
    if isinstance(op, ReshardOp):
        return stays_on_stage(op.operands[0], op)
    return isinstance(op, AtenOp) and (not op.is_random or (SITE.is_on(op) and not REPLICATED.get(op, False)))


def stays_on_stage(value: SSAValue, user: Operation) -> bool:
    source, target = tensor_of(value).layout, tensor_of(user.results[0]).layout
    return not (source and target and are_apart(source, target))


def repeat_in_backward(backward: Sequence[Operation], dropped: Container[SSAValue]) -> None:
    copies: dict[SSAValue, SSAValue] = {}
    for user in backward:
        wanted = [value for value in user.operands if value in dropped and stays_on_stage(value, user)]
        # Depth first, with a stack of our own: a region can be thousands of ops deep.
        stack = wanted[::-1]
        while stack:
            op = stack[-1].owner
            assert isinstance(op, Operation)
            if missing := [value for value in op.operands if value in dropped and value not in copies]:
                stack += missing[::-1]
            elif stack.pop() not in copies:
                operands = [copies[value] if value in dropped else value for value in op.operands]
                copies.update(zip(op.results, repeated(op, operands, user).results, strict=True))
        if wanted:
            user.operands = [copies[value] if value in wanted else value for value in user.operands]


def drop_values(block: Block, values: Collection[SSAValue]) -> None:
    """For a block that has its reshards. Views go with their base, and repeated ops share the backward's gathers."""
    dropped = set(values)
    for op in block.ops:
        if is_view(op) and phase_of(op) == Phase.FORWARD and op.operands[0] in dropped:
            dropped.add(op.results[0])
    repeat_in_backward([op for op in block.ops if op.results and phase_of(op) == Phase.BACKWARD], dropped)
    first: dict[object, Operation] = {}
    for op in list(block.ops):
        if phase_of(op) == Phase.BACKWARD and is_gather(op):
            source = op.operands[0]
            key = source, op.results[0].type, isinstance(source.owner, LoadOp) and origin_of(op).module
            if first.setdefault(key, op) is not op:
                erase(op, first[key].results)
    erase_dead_ops(block, only=lambda op: isinstance(op, ReshardOp) or is_view(op))
