"""Moving collectives up: reductions to where their data is made, and gathers of state ahead of their use."""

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
from shardir.passes.overlapping.buckets import Bucket, Limits, key_of
from shardir.passes.sharding.casts import is_state_cast, load_behind


def delay_weight_gradients(ops: Sequence[Operation]) -> list[Operation]:
    """Moves the last two weight gradients before each reduction of activation gradients to just after it.

    Only the update needs a weight gradient, so its product is work that can hide the reduction.
    """
    position = {op: index for index, op in enumerate(ops)}
    new_position, movable = dict(position), deque[Operation](maxlen=2)
    for op in ops:
        if phase_of(op) != Phase.BACKWARD:
            continue
        if isinstance(op, AllReduceOp | ReduceScatterOp) and not _ends_backward(op):
            for product in movable:
                if all(position[use.operation] > position[op] for use in product.results[0].uses):
                    new_position[product] = position[op]
            movable.clear()
        elif op.name == "aten.mm" and all(
            _ends_backward(use.operation) for use in op.results[0].uses
        ):
            movable.append(op)
    return sorted(ops, key=lambda op: (new_position[op], new_position[op] != position[op]))


def _ends_backward(op: Operation) -> bool:
    """Whether an op lies after the backward pass, or is a collective whose results go only there."""
    users = (use.operation for result in op.results for use in result.uses)
    return (
        isinstance(op, ReturnOp)
        or phase_of(op) == Phase.UPDATE
        or (isinstance(op, CollectiveOp) and all(map(_ends_backward, users)))
    )


def hoist_collectives(ops: Sequence[Operation], limits: Limits) -> list[Operation]:
    """Moves each collective that adds no memory up to its operand, together with the cheap ops that feed it."""
    hoisted: set[Operation] = set()
    for op in reversed(ops):
        if isinstance(op, CommunicationOp):
            if (
                not isinstance(op, SendOp | RecvOp)
                and not _gathers_state(op)
                and _adds_no_memory(op, limits)
            ):
                hoisted.add(op)
        elif any(
            use.operation in hoisted for result in op.results for use in result.uses
        ) and _is_cheap(op, limits):
            hoisted.add(op)
    position: dict[Operation | Block, int] = {}
    for index, op in enumerate(ops):
        if op in hoisted:  # the sort is stable, so it lands just after its last operand
            position[op] = max(
                (position.get(operand.owner, -1) for operand in op.operands), default=-1
            )
        else:
            position[op] = index
    return sorted(ops, key=position.__getitem__)


def _adds_no_memory(op: Operation, limits: Limits) -> bool:
    shrinks = (
        tensor_of(op.results[0]).bytes <= tensor_of(op.operands[0]).bytes
        and op.operands[0].has_one_use()
    )
    return shrinks or limits.are_small(op.results)


def _is_cheap(op: Operation, limits: Limits) -> bool:
    if isinstance(op, SliceOp):
        return _adds_no_memory(op, limits)
    return (
        isinstance(op, AtenOp)
        and not op.is_random
        and (op.definition.view or limits.are_small(op.results))
    )


def _gathers_state(op: Operation) -> bool:
    return isinstance(op, AllGatherOp) and load_behind(op.operands[0]) is not None


def _reads_of(gather: Operation) -> list[Operation]:
    """The load of the state that is gathered, and then its cast if it has one."""
    ops = load_behind(gather.operands[0]), gather.operands[0].owner
    return list(dict.fromkeys(op for op in ops if isinstance(op, Operation)))


def prefetch_state(ops: Sequence[Operation], limits: Limits) -> list[Operation | Bucket]:
    """Replaces the gathers of state by buckets, each of which starts while earlier ones are in use."""
    buckets = _gather_buckets(ops, limits)
    starts = _prefetch_points(buckets, limits)
    gathers = {op for bucket in buckets for op in bucket.members}
    order: dict[
        Operation | Bucket, None
    ] = {}  # an ordered set, so a load stays where it was first needed
    for op in ops:
        for bucket in starts.get(op, ()):
            reads = [read for gather in bucket.members for read in _reads_of(gather)]
            order |= dict.fromkeys([*reads, bucket])
        is_erased = op.parent is None
        if op not in gathers and not is_erased:
            order[op] = None
    return list(order)


def _prefetch_points(buckets: Sequence[Bucket], limits: Limits) -> dict[Operation, list[Bucket]]:
    """The buckets that start at each op. A bucket starts where the earliest one that the limit allows is needed."""
    starts: dict[Operation, list[Bucket]] = {}
    window: deque[Bucket] = deque()  # the bucket in use, and those that are prefetched behind it
    for bucket in buckets:
        window.append(bucket)
        while (
            len(window) > 1
            and sum(each.bytes for each in window) - window[0].bytes > limits.in_flight[AllGatherOp]
        ):
            window.popleft()
        starts.setdefault(window[0].members[0], []).append(bucket)
    return starts


def _gather_buckets(ops: Sequence[Operation], limits: Limits) -> list[Bucket]:
    """The gathers of state in buckets, in order of need.

    A gather that repeats one in the latest bucket is erased, as happens where the forward pass turns into the backward.
    """
    buckets: list[Bucket] = []
    filling: dict[object, Bucket] = {}
    gathered: dict[object, tuple[Operation, Bucket]] = {}
    for op in ops:
        if not (isinstance(op, AllGatherOp) and (load := load_behind(op.operands[0]))):
            continue
        tensor = load.symbol, op.results[0].type
        earlier, earlier_bucket = gathered.get(tensor, (None, None))
        if earlier is not None and earlier_bucket is buckets[-1]:
            source = _reads_of(op)[-1]
            erase(op, earlier.results)
            if is_state_cast(source) and source.results[0].first_use is None:
                erase(source)
            continue
        bucket = filling.get(key_of(op))
        # The bucket of a rare kind of gather is closed early, or it would start far ahead of its last member.
        if bucket is None or bucket not in buckets[-3:] or not limits.has_room(bucket, op):
            bucket = filling[key_of(op)] = Bucket()
            buckets.append(bucket)
        bucket.add(op)
        gathered[tensor] = op, bucket
    return buckets
