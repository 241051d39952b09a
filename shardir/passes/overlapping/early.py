"""Moving collectives up, to where their data is made."""

from collections import deque
from collections.abc import Sequence

from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Operation

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.collectives import (
    AllReduceOp,
    CollectiveOp,
    CommunicationOp,
    RecvOp,
    ReduceScatterOp,
    SendOp,
    SliceOp,
)
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.types import tensor_of
from shardir.passes.dataflow import consumers
from shardir.passes.overlapping.buckets import Limits
from shardir.passes.overlapping.compression import is_transport_cast
from shardir.passes.overlapping.prefetch import StateGathers


def delay_weight_gradients(ops: Sequence[Operation]) -> list[Operation]:
    """Moves up to two weight gradients behind each reduction of activation gradients.

    They are the last two before it. Only the update needs a weight gradient, so its product is work
    that can hide the reduction.
    """
    position = {op: index for index, op in enumerate(ops)}
    new_position = dict(position)
    movable: deque[Operation] = deque(maxlen=2)
    for op in ops:
        if phase_of(op) != Phase.BACKWARD:
            continue
        if isinstance(op, AllReduceOp | ReduceScatterOp) and not _ends_backward(op):
            for product in movable:
                if all(position[user] > position[op] for user in consumers(product)):
                    new_position[product] = position[op]
            movable.clear()
        elif op.name == "aten.mm" and all(map(_ends_backward, consumers(op))):
            movable.append(op)
    # A moved product shares the reduction's position, and the second key puts it behind.
    return sorted(ops, key=lambda op: (new_position[op], new_position[op] != position[op]))


def _ends_backward(op: Operation) -> bool:
    """Returns whether an op follows the backward pass, or is a collective that feeds only those."""
    if isinstance(op, ReturnOp) or phase_of(op) == Phase.UPDATE:
        return True
    only_moves = isinstance(op, CollectiveOp) or is_transport_cast(op)
    return only_moves and all(map(_ends_backward, consumers(op)))


def hoist_collectives(
    ops: Sequence[Operation], gathers: StateGathers, limits: Limits, weights_are_near: bool
) -> list[Operation]:
    """Moves each collective that adds no memory up to its operand, with the cheap ops before it.

    If the weights lie on the device, the reductions that give their fp8 scales move up too, and so
    share one bucket.
    """
    scaling = {op for each in gathers.values() for op in each} if weights_are_near else ()
    hoisted: set[Operation] = set()
    for op in reversed(ops):
        if isinstance(op, CommunicationOp):
            # `prefetch_state` places the gathers of state.
            stays = isinstance(op, SendOp | RecvOp) or op in gathers
            if not stays and _adds_no_memory(op, limits):
                hoisted.add(op)
        elif not hoisted.isdisjoint(users := consumers(op)):
            is_used_up = op in scaling and isinstance(op, AtenOp) and len(users) == 1
            if is_used_up or _is_cheap(op, limits):
                hoisted.add(op)
    position: dict[Operation | Block, int] = {}
    for index, op in enumerate(ops):
        if op in hoisted:  # the sort is stable, so it lands just after its last operand
            sources = (position.get(operand.owner, -1) for operand in op.operands)
            position[op] = max(sources, default=-1)
        else:
            position[op] = index
    return sorted(ops, key=position.__getitem__)


def _adds_no_memory(op: Operation, limits: Limits) -> bool:
    operand = op.operands[0]
    shrinks = tensor_of(op.results[0]).bytes <= tensor_of(operand).bytes
    return (shrinks and operand.has_one_use()) or limits.are_small(op.results)


def _is_cheap(op: Operation, limits: Limits) -> bool:
    if isinstance(op, SliceOp) or is_transport_cast(op):
        return _adds_no_memory(op, limits)
    return (
        isinstance(op, AtenOp)
        and not op.is_random
        and (op.definition.view or limits.are_small(op.results))
    )
