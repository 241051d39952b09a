"""Moving collectives up: reductions to where their data is made, and gathers of state ahead."""

from collections import deque
from collections.abc import Sequence

from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Operation

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import erase
from shardir.dialects.dist.collectives import (
    AllGatherOp,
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
from shardir.passes.overlapping.buckets import Bucket, Limits
from shardir.passes.overlapping.compression import is_transport_cast
from shardir.passes.sharding.casts import is_state_cast, load_behind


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


def hoist_collectives(ops: Sequence[Operation], limits: Limits) -> list[Operation]:
    """Moves each collective that adds no memory up to its operand, with the cheap ops before it."""
    hoisted: set[Operation] = set()
    for op in reversed(ops):
        if isinstance(op, CommunicationOp):
            # `prefetch_state` places the gathers of state.
            stays = isinstance(op, SendOp | RecvOp) or _gathers_state(op)
            if not stays and _adds_no_memory(op, limits):
                hoisted.add(op)
        elif not hoisted.isdisjoint(consumers(op)) and _is_cheap(op, limits):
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


def _gathers_state(op: Operation) -> bool:
    return isinstance(op, AllGatherOp) and load_behind(op.operands[0]) is not None


def _reads_of(gather: Operation) -> list[Operation]:
    """Returns the load of the state that is gathered, and then its cast if it has one."""
    ops = load_behind(gather.operands[0]), gather.operands[0].owner
    return list(dict.fromkeys(op for op in ops if isinstance(op, Operation)))


def prefetch_state(ops: Sequence[Operation], limits: Limits) -> list[Operation | Bucket]:
    """Replaces the gathers of state by buckets, which start while earlier ones are in use."""
    buckets = _gather_buckets(ops, limits)
    starts = _prefetch_points(buckets, limits)
    gathers = {op for bucket in buckets for op in bucket.members}
    # An ordered set, so that a load stays where it was first needed.
    order: dict[Operation | Bucket, None] = {}
    for op in ops:
        for bucket in starts.get(op, ()):
            reads = [read for gather in bucket.members for read in _reads_of(gather)]
            order |= dict.fromkeys([*reads, bucket])
        is_erased = op.parent is None
        if op not in gathers and not is_erased:
            order[op] = None
    return list(order)


def _prefetch_points(buckets: Sequence[Bucket], limits: Limits) -> dict[Operation, list[Bucket]]:
    """Returns the buckets that start at each op.

    A bucket starts as many buckets ahead of its own use as the limit on bytes in flight allows.
    """
    starts: dict[Operation, list[Bucket]] = {}
    window: deque[Bucket] = deque()  # the bucket in use, and those that are prefetched behind it
    for bucket in buckets:
        window.append(bucket)
        while len(window) > 1 and _prefetched_bytes(window) > limits.in_flight[AllGatherOp]:
            window.popleft()
        starts.setdefault(window[0].members[0], []).append(bucket)
    return starts


def _prefetched_bytes(window: deque[Bucket]) -> int:
    return sum(bucket.bytes for bucket in window) - window[0].bytes


def _gather_buckets(ops: Sequence[Operation], limits: Limits) -> list[Bucket]:
    """Returns the gathers of state in buckets, in order of need.

    A gather that repeats one in the latest bucket is erased, as happens where the forward pass
    turns into the backward.
    """
    buckets: list[Bucket] = []
    filling: dict[object, Bucket] = {}
    gathered: dict[object, tuple[Operation, Bucket]] = {}
    for op in ops:
        if not isinstance(op, AllGatherOp):
            continue
        load = load_behind(op.operands[0])
        if load is None:
            continue
        tensor = load.symbol, op.results[0].type
        earlier, earlier_bucket = gathered.get(tensor, (None, None))
        if earlier is not None and earlier_bucket is buckets[-1]:
            source = _reads_of(op)[-1]
            erase(op, earlier.results)
            if is_state_cast(source) and source.results[0].first_use is None:
                erase(source)
            continue
        bucket = filling.get(limits.key_of(op))
        # Only the last three buckets are open. Otherwise that of a rare kind of gather would start
        # far ahead of its last member.
        if bucket is None or bucket not in buckets[-3:] or not limits.has_room(bucket, op):
            bucket = filling[limits.key_of(op)] = Bucket()
            buckets.append(bucket)
        bucket.add(op)
        gathered[tensor] = op, bucket
    return buckets
