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
from shardir.dialects.dist.origin import origin_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import tensor_of
from shardir.passes.overlapping.buckets import Bucket, Limits, key_of


def covered(ops: Sequence[Operation]) -> list[Operation]:
    """The last weight gradients before a collective of the backward pass follow it, to compute while it runs."""
    position = {op: index for index, op in enumerate(ops)}
    after, spare = dict(position), deque[Operation](maxlen=2)
    for op in ops:
        if origin_of(op).phase != "backward":
            continue
        if isinstance(op, AllReduceOp | ReduceScatterOp) and not _ends_backward(op):
            for product in spare:
                if all(position[use.operation] > position[op] for use in product.results[0].uses):
                    after[product] = position[op]
            spare.clear()
        elif op.name == "aten.mm" and all(_ends_backward(use.operation) for use in op.results[0].uses):
            spare.append(op)
    return sorted(ops, key=lambda op: (after[op], after[op] != position[op]))


def _ends_backward(op: Operation) -> bool:
    users = (use.operation for result in op.results for use in result.uses)
    return (
        isinstance(op, ReturnOp)
        or origin_of(op).phase == "update"
        or (isinstance(op, CollectiveOp) and all(map(_ends_backward, users)))
    )


def hoisted(ops: Sequence[Operation], limits: Limits) -> list[Operation]:
    """Each collective that adds no memory follows its operand at once, and so do the cheap ops that feed it."""
    urgent: set[Operation] = set()
    for op in reversed(ops):
        if isinstance(op, CommunicationOp):
            if not isinstance(op, SendOp | RecvOp) and not _gathers_state(op) and _adds_no_memory(op, limits):
                urgent.add(op)
        elif any(use.operation in urgent for result in op.results for use in result.uses) and _is_cheap(op, limits):
            urgent.add(op)
    after: dict[Operation | Block, int] = {}
    for index, op in enumerate(ops):
        after[op] = max((after.get(v.owner, -1) for v in op.operands), default=-1) if op in urgent else index
    return sorted(ops, key=after.__getitem__)


def _adds_no_memory(op: Operation, limits: Limits) -> bool:
    shrinks = tensor_of(op.results[0]).bytes <= tensor_of(op.operands[0]).bytes and op.operands[0].has_one_use()
    return shrinks or limits.are_small(op.results)


def _is_cheap(op: Operation, limits: Limits) -> bool:
    if isinstance(op, SliceOp):
        return _adds_no_memory(op, limits)
    return isinstance(op, AtenOp) and not op.is_random and (op.definition.view or limits.are_small(op.results))


def _gathers_state(op: Operation) -> bool:
    return isinstance(op, AllGatherOp) and isinstance(op.operands[0].owner, LoadOp)


def prefetched(ops: Sequence[Operation], limits: Limits) -> list[Operation | Bucket]:
    """Gathers of state become buckets, each of which starts while earlier ones are in use."""
    buckets = _gather_buckets(ops, limits)
    starts: dict[Operation, list[Bucket]] = {}
    ahead: deque[Bucket] = deque()
    for bucket in buckets:
        ahead.append(bucket)
        limit = limits.in_flight[AllGatherOp]
        while len(ahead) > 1 and sum(later.bytes for later in ahead) - ahead[0].bytes > limit:
            ahead.popleft()
        starts.setdefault(ahead[0].members[0], []).append(bucket)
    members = {op for bucket in buckets for op in bucket.members}
    order: dict[Operation | Bucket, None] = {}
    for op in ops:
        for bucket in starts.get(op, ()):
            loads = (member.operands[0].owner for member in bucket.members)
            order |= dict.fromkeys([*(load for load in loads if isinstance(load, LoadOp)), bucket])
        if op not in members and op.parent is not None:
            order[op] = None
    return list(order)


def _gather_buckets(ops: Sequence[Operation], limits: Limits) -> list[Bucket]:
    """In order of need. A gather that repeats one of the same bucket, as at the turn to backward, is dropped."""
    buckets: list[Bucket] = []
    filling: dict[object, Bucket] = {}
    earlier: dict[object, tuple[Operation, Bucket]] = {}
    for op in ops:
        if isinstance(op, AllGatherOp) and isinstance(load := op.operands[0].owner, LoadOp):
            bucket, what = filling.get(key := key_of(op)), (load.symbol, op.results[0].type)
            if what in earlier and earlier[what][1] is buckets[-1]:
                erase(op, earlier[what][0].results)
                continue
            # A rare kind of gather must not stay open, and start far ahead of its last member.
            if bucket is None or bucket not in buckets[-3:] or not limits.has_room(bucket, op):
                buckets.append(bucket := Bucket())
            bucket.add(op)
            filling[key], earlier[what] = bucket, (op, bucket)
    return buckets
