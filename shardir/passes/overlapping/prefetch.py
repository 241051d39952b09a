"""Gathering ZeRO 3's weights in buckets, ahead of their use."""

from collections import deque
from collections.abc import Mapping, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import erase
from shardir.dialects.dist.collectives import AllGatherOp, AllReduceOp
from shardir.dialects.dist.state import LoadOp
from shardir.passes.dataflow import producers
from shardir.passes.overlapping.buckets import Bucket, Limits
from shardir.passes.sharding.casts import is_state_cast, load_behind
from shardir.passes.training.scale_shards import fp8_weights

StateGathers = Mapping[Operation, Sequence[Operation]]
"""The gathers of state, each with the ops that make its shard from state alone, in order."""


def state_gathers(function: FuncOp) -> StateGathers:
    """Finds the gathers of a state as it is, cast to fewer bits, or scaled for fp8."""
    scaled = fp8_weights(function)
    found: dict[Operation, Sequence[Operation]] = {}
    for op in function.body.block.ops:
        if not isinstance(op, AllGatherOp):
            continue
        shard = op.operands[0]
        if load := load_behind(shard):
            found[op] = [load] if shard.owner is load else [load, *producers(op)]
        elif shard in scaled and all(map(_may_move, scaled[shard])):
            found[op] = scaled[shard]
    return found


def _may_move(op: Operation) -> bool:
    return isinstance(op, LoadOp | AllReduceOp) or (isinstance(op, AtenOp) and not op.is_random)


def prefetch_state(
    ops: Sequence[Operation], gathers: StateGathers, limits: Limits
) -> list[Operation | Bucket]:
    """Replaces the gathers of state by buckets, which start while earlier ones are in use."""
    buckets = _gather_buckets([op for op in ops if op in gathers], limits)
    starts = _prefetch_points(buckets, limits)
    # An ordered set, so that a load stays where it was first needed.
    order: dict[Operation | Bucket, None] = {}
    for op in ops:
        for bucket in starts.get(op, ()):
            reads = [read for gather in bucket.members for read in gathers[gather]]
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


def _gather_buckets(gathers: Sequence[Operation], limits: Limits) -> list[Bucket]:
    """Returns the gathers of state in buckets, in order of need.

    A gather that repeats one in the latest bucket is erased, as happens where the forward pass
    turns into the backward.
    """
    buckets: list[Bucket] = []
    filling: dict[object, Bucket] = {}
    gathered: dict[object, tuple[Operation, Bucket]] = {}
    for op in gathers:
        assert isinstance(op, AllGatherOp)
        # Two casts to fp8 may have one type and different scales.
        load = load_behind(op.operands[0])
        tensor = (load.symbol, op.results[0].type) if load else op
        earlier, earlier_bucket = gathered.get(tensor, (None, None))
        if earlier is not None and earlier_bucket is buckets[-1]:
            (source,) = producers(op)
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
