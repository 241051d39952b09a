"""Filling buckets, and waiting for each as late as possible.

A collective joins the open bucket of its kind, which starts where its last member joined. An op that reads a result
in flight is put off, if that costs no memory. The first op that cannot be put off closes the bucket and waits.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Operation

from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.dist.collectives import AllReduceOp, CollectiveOp, CommunicationOp, RecvOp, SendOp
from shardir.dialects.dist.origin import origin_of
from shardir.dialects.dist.state import StoreOp
from shardir.passes.overlapping.buckets import Bucket, Finish, Limits, key_of

Item = Operation | Bucket | Finish


def scheduled(items: Sequence[Operation | Bucket], limits: Limits) -> list[Item]:
    schedule = _Schedule(limits)
    for item in items:
        if isinstance(item, Bucket):
            schedule.start(item, item.members)
        else:
            schedule.visit(item)
    return list(schedule.order)


class _Schedule:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.order: dict[Item, None] = {}
        self.open: dict[object, Bucket] = {}
        self.flying: dict[Operation | Block, Bucket] = {}
        self.started: dict[Bucket, int] = {}
        self.holding: deque[Bucket] = deque()
        """The buckets in flight whose buffers a wait would free, oldest first."""
        self.deferred: dict[Operation, int] = {}
        self.clock = 0

    def visit(self, op: Operation) -> None:
        self.clock += 1
        is_blocked = any(v.owner in self.flying or v.owner in self.deferred for v in op.operands)
        if is_blocked and self._can_defer(op):
            self.deferred[op] = self.clock
        elif isinstance(op, ReturnOp):
            self._run_deferred(list(self.deferred))
            self._wait(self.flying.values())
            self.order[op] = None
        else:
            if is_blocked:
                self._run_deferred(self._needed_by(op))
            self._place(op)

    def start(self, bucket: Bucket, new: Iterable[Operation]) -> None:
        self.clock += 1
        self.order.pop(bucket, None)
        self.order[bucket], self.started[bucket] = None, self.clock
        self.flying |= dict.fromkeys(new, bucket)

    def _can_defer(self, op: Operation) -> bool:
        if not isinstance(op, RuledOp):
            return isinstance(op, CollectiveOp | StoreOp) and not isinstance(op, SendOp | RecvOp)
        if isinstance(op, AtenOp) and (op.is_random or op.definition.view):
            return not op.is_random
        return (
            not isinstance(op, AtenOp)
            or origin_of(op).phase == "update"
            or self.limits.are_small((*op.operands, *op.results))
        )

    def _needed_by(self, op: Operation) -> list[Operation]:
        found, stack = set[Operation](), [op]
        while stack:
            for operand in stack.pop().operands:
                if isinstance(owner := operand.owner, Operation) and owner in self.deferred and owner not in found:
                    found.add(owner)
                    stack.append(owner)
        return sorted(found, key=self.deferred.__getitem__)

    def _run_deferred(self, ops: list[Operation]) -> None:
        """In waves, so that collectives among the ops fill buckets too. In a wave, what arrives first goes first."""
        while ops:
            arrival: dict[Operation | Block, int] = {}
            for op in ops:
                owners = [operand.owner for operand in op.operands]
                waits = (self.started[self.flying[o]] if o in self.flying else arrival.get(o, 0) for o in owners)
                if all(o not in self.deferred or (o in arrival and not isinstance(o, CommunicationOp)) for o in owners):
                    arrival[op] = max(waits, default=0)
            for op in sorted((op for op in ops if op in arrival), key=arrival.__getitem__):
                if self.deferred.pop(op, None):
                    self._place(op)
            ops = [op for op in ops if op in self.deferred]

    def _place(self, op: Operation) -> None:
        self._wait(self.flying[v.owner] for v in op.operands if v.owner in self.flying)
        if isinstance(op, RecvOp):
            self.start(Bucket([op]), [op])
        elif isinstance(op, CommunicationOp) and not isinstance(op, SendOp):
            self._join(op)
        else:
            self.order[op] = None

    def _join(self, op: CommunicationOp) -> None:
        bucket = self.open.get(key := key_of(op))
        if bucket is None or Finish(bucket) in self.order or not self.limits.has_room(bucket, op):
            bucket = self.open[key] = Bucket()
            self.holding.extend(() if isinstance(op, AllReduceOp) else [bucket])
        bucket.add(op)
        limit = self.limits.in_flight[type(op)]
        while bucket in self.holding and sum(b.bytes for b in self.holding if b is not bucket) > limit:
            self._wait([next(b for b in self.holding if b is not bucket)])
        self.start(bucket, [op])

    def _wait(self, buckets: Iterable[Bucket]) -> None:
        for bucket in sorted(set(buckets), key=self.started.__getitem__):
            self.order[Finish(bucket)] = None
            if bucket in self.holding:
                self.holding.remove(bucket)
            for member in bucket.members:
                del self.flying[member]
                for use in member.results[0].uses:  # a store frees the result
                    if isinstance(use.operation, StoreOp) and self.deferred.pop(use.operation, None):
                        self.order[use.operation] = None
