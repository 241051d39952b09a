"""Computing forward values again in the backward phase, each right before it is first needed.

Such a value is "dropped": the backward phase reads a copy, so the original is freed early.
`recompute` chooses the values by module, and `fit-memory` one by one.
"""

from collections.abc import Collection, Container, Sequence

from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.annotations import REPLICATED, SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import erase
from shardir.dialects.dist.halo import HaloBase
from shardir.dialects.dist.origin import Phase, origin_of, phase_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.transitions import are_apart
from shardir.dialects.dist.types import tensor_of
from shardir.passes.dead_code import erase_dead_ops
from shardir.passes.sharding.views import is_view
from shardir.passes.training.regather import copy_into_backward, is_gather


def is_repeatable(op: Operation) -> bool:
    """Returns whether a second run gives the same result on the same ranks."""
    if isinstance(op, ReshardOp):
        return stays_on_stage(op.operands[0], op)
    if not isinstance(op, AtenOp):
        return isinstance(op, HaloBase)
    if op.is_random:  # it gets the same numbers again only by its site
        return SITE.is_on(op) and not REPLICATED.get(op, False)
    return True


def stays_on_stage(value: SSAValue, user: Operation) -> bool:
    """Returns whether `user` runs on ranks that hold `value`, as far as their layouts are known."""
    source = tensor_of(value).layout
    target = tensor_of(user.results[0]).layout
    return not (source and target and are_apart(source, target))


def repeat_in_backward(backward: Sequence[Operation], dropped: Container[SSAValue]) -> None:
    """Makes the ops of `backward` read new copies of the `dropped` values, each made once."""
    copies: dict[SSAValue, SSAValue] = {}
    for user in backward:
        wanted = [x for x in user.operands if x in dropped and stays_on_stage(x, user)]
        if wanted:
            _make_copies(wanted, dropped, copies, before=user)
            user.operands = [copies[x] if x in wanted else x for x in user.operands]


def _make_copies(
    wanted: list[SSAValue],
    dropped: Container[SSAValue],
    copies: dict[SSAValue, SSAValue],
    before: Operation,
) -> None:
    """Adds the `wanted` values to `copies`, each after the dropped values that it is made from."""
    # Depth first, with a stack of our own: a region can be thousands of ops deep.
    stack = wanted[::-1]
    while stack:
        op = stack[-1].owner
        assert isinstance(op, Operation)
        missing = [value for value in op.operands if value in dropped and value not in copies]
        if missing:
            stack += missing[::-1]
        elif stack.pop() not in copies:
            operands = [copies[value] if value in dropped else value for value in op.operands]
            copy = copy_into_backward(op, operands, before)
            copies.update(zip(op.results, copy.results, strict=True))


def drop_values(block: Block, values: Collection[SSAValue]) -> None:
    """Has the backward phase compute `values` again, in a block that has its reshards already."""
    dropped = set(values)
    for op in block.ops:
        # A view that stayed would keep its base alive.
        if is_view(op) and phase_of(op) == Phase.FORWARD and op.operands[0] in dropped:
            dropped.add(op.results[0])
    backward = [op for op in block.ops if op.results and phase_of(op) == Phase.BACKWARD]
    repeat_in_backward(backward, dropped)
    _share_backward_gathers(block)
    erase_dead_ops(block, only=lambda op: isinstance(op, ReshardOp) or is_view(op))


def _share_backward_gathers(block: Block) -> None:
    """Merges the gathers of the repeated ops with those that the backward phase had.

    As in `insert-reshards`, a gathered state is shared only within a module.
    """
    first_of: dict[object, Operation] = {}
    for op in list(block.ops):
        if phase_of(op) == Phase.BACKWARD and is_gather(op):
            source = op.operands[0]
            module = origin_of(op).module if isinstance(source.owner, LoadOp) else None
            first = first_of.setdefault((source, op.results[0].type, module), op)
            if first is not op:
                erase(op, first.results)
