"""Filling buckets, and waiting for each as late as possible.

A collective joins the open bucket of its kind, which starts where its last member joined. An op
that reads a result in flight is deferred, if that costs no memory. The first op that cannot be
deferred closes the bucket and waits.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Operation

from shardir.dialects.aten.assertions import ASSERT
from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.blocks.stacks import CarryInOp, LoopBeginOp, LoopEndOp
from shardir.dialects.calls import YieldOp
from shardir.dialects.dist.collectives import (
    AllReduceOp,
    CollectiveOp,
    CommunicationOp,
    RecvOp,
    ReduceScatterOp,
    SendOp,
)
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.state import StoreOp
from shardir.passes.dataflow import producers
from shardir.passes.overlapping.buckets import Bucket, Limits, Wait, bytes_of
from shardir.passes.overlapping.compression import is_transport_cast

Item = Operation | Bucket | Wait


def place_waits(items: Sequence[Operation | Bucket], limits: Limits) -> list[Item]:
    """Returns the final order of the ops, with the start of each bucket and the wait for it."""
    scheduler = _Scheduler(limits)
    for item in items:
        if isinstance(item, Bucket):
            scheduler.prefetch(item)
        else:
            scheduler.visit(item)
    return list(scheduler.order)


class _Scheduler:
    """Visits the ops in program order, and builds the new order."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.order: dict[Item, None] = {}
        """The result so far, as an ordered set."""
        self.open: dict[object, Bucket] = {}
        """The bucket that each kind of collective joins next."""
        self.in_flight: dict[Operation | Block, Bucket] = {}
        """The collectives that have started and not been waited for."""
        self.holding: deque[Bucket] = deque()
        """The buckets in flight whose buffers a wait would free, oldest first."""
        self.clock = 0
        """A counter that orders the two kinds of event below."""
        self.started: dict[Bucket, int] = {}
        """When each bucket last got a member."""
        self.deferred: dict[Operation, int] = {}
        """The ops that have been visited and not yet placed, with when they were visited."""

    def visit(self, op: Operation) -> None:
        """Places the next op of the program, or defers it."""
        self.clock += 1
        is_blocked = any(v.owner in self.in_flight or v.owner in self.deferred for v in op.operands)
        if is_blocked and self._can_defer(op):
            self.deferred[op] = self.clock
        elif isinstance(op, ReturnOp | YieldOp):
            self._run_deferred(list(self.deferred))
            self._wait(self.in_flight.values())
            self.order[op] = None
        else:
            if isinstance(op, LoopBeginOp | LoopEndOp):
                self._reach_border(op)
            if is_blocked:
                self._run_deferred(self._with_sources(producers(op)))
            self._place(op)

    def prefetch(self, bucket: Bucket) -> None:
        """Starts a full bucket, after any deferred op that it reads."""
        sources = (op for member in bucket.members for op in producers(member))
        self._run_deferred(self._with_sources(sources))
        self.start(bucket, bucket.members)

    def start(self, bucket: Bucket, new: Iterable[Operation]) -> None:
        """Moves a bucket's start to the end of the order, now that it has `new` members."""
        self.clock += 1
        self.order.pop(bucket, None)
        self.order[bucket] = None
        self.started[bucket] = self.clock
        self.in_flight |= dict.fromkeys(new, bucket)

    def _reach_border(self, marker: LoopBeginOp | LoopEndOp) -> None:
        """Finishes the work of a stack's repeats that must not pile up beyond a loop's end.

        What a forward or a backward loop leaves in flight overlaps with its next turn, so it must
        be awaited before another loop begins. A loop of the update finishes each turn.
        """
        repetition = self.limits.repetition
        is_end = isinstance(marker, LoopEndOp)
        if is_end and phase_of(marker) != Phase.UPDATE:
            return
        if is_end:
            self._run_deferred(
                self._with_sources(op for op in self.deferred if op in repetition.stack_of)
            )
        started = (bucket for bucket in self.holding if bucket.members[0] in repetition.stack_of)
        self._wait(list(started))

    def _can_defer(self, op: Operation) -> bool:
        """Returns whether an op can run later at no cost.

        That must keep no large tensor alive, and reorder no message or random number. An assertion
        must fail before any write that follows it.
        """
        if isinstance(op, SendOp | RecvOp | CarryInOp):
            return False
        if not isinstance(op, AtenOp):
            return isinstance(op, CollectiveOp | StoreOp | RuledOp)
        if op.is_random or op.name == ASSERT:
            return False
        if is_transport_cast(op):
            return True
        is_small = self.limits.are_small((*op.operands, *op.results))
        return bool(op.definition.view) or phase_of(op) == Phase.UPDATE or is_small

    def _with_sources(self, ops: Iterable[Operation]) -> list[Operation]:
        """Returns the deferred ones of `ops`, and those that they depend on, in program order."""
        found: set[Operation] = set()
        pending = list(ops)
        while pending:
            op = pending.pop()
            if op in self.deferred and op not in found:
                found.add(op)
                pending += producers(op)
        return sorted(found, key=self.deferred.__getitem__)

    def _run_deferred(self, ops: list[Operation]) -> None:
        """Places deferred ops in waves, so that the collectives among them can fill buckets too."""
        while ops:
            for op in self._next_wave(ops):
                if self.deferred.pop(op, None):  # a wait may have placed it meanwhile
                    self._place(op)
            ops = [op for op in ops if op in self.deferred]

    def _next_wave(self, ops: list[Operation]) -> list[Operation]:
        """Returns those of `ops` that wait for no deferred collective.

        They are ordered by when the buckets that they need have started.
        """
        arrival: dict[Operation | Block, int] = {}

        def is_available(owner: Operation | Block) -> bool:
            if owner not in self.deferred:
                return True
            return owner in arrival and not isinstance(owner, CommunicationOp)

        def arrives_at(owner: Operation | Block) -> int:
            if owner in self.in_flight:
                return self.started[self.in_flight[owner]]
            return arrival.get(owner, 0)

        for op in ops:
            owners = [operand.owner for operand in op.operands]
            if all(map(is_available, owners)):
                arrival[op] = max(map(arrives_at, owners), default=0)
        return sorted((op for op in ops if op in arrival), key=arrival.__getitem__)

    def _place(self, op: Operation) -> None:
        """Appends an op to the order, after the waits for its operands."""
        self._wait(self.in_flight[v.owner] for v in op.operands if v.owner in self.in_flight)
        if isinstance(op, RecvOp):
            self.start(Bucket([op]), [op])
        elif isinstance(op, CommunicationOp) and not isinstance(op, SendOp):
            self._join(op)
        else:
            self.order[op] = None

    def _join(self, op: CommunicationOp) -> None:
        """Adds a collective to the open bucket of its kind, or to a new one."""
        key = self.limits.key_of(op)
        bucket = self.open.get(key)
        if bucket is not None and Wait(bucket) in self.order:
            bucket = None
        if bucket is None or not self.limits.has_room(bucket, op):
            # A repeat cannot top a bucket up with the next one's tensors. Its updated weights all
            # start together, so the bucket with more room may as well stay open.
            is_repeated_update = (
                op in self.limits.repetition.stack_of and phase_of(op) == Phase.UPDATE
            )
            stays_open = is_repeated_update and bucket is not None and bucket.bytes < bytes_of(op)
            bucket = Bucket()
            if not stays_open:
                self.open[key] = bucket
            if not isinstance(op, AllReduceOp):  # which works in place
                self.holding.append(bucket)
        bucket.add(op)
        if bucket in self.holding:
            self._make_room(bucket, self.limits.in_flight[type(op)])
        self.start(bucket, [op])

    def _make_room(self, bucket: Bucket, limit: int) -> None:
        """Waits for the oldest of the other buckets, until the rest hold at most `limit` bytes."""
        others = [other for other in self.holding if other is not bucket]
        while sum(other.bytes for other in others) > limit:
            self._wait([others.pop(0)])

    def _wait(self, buckets: Iterable[Bucket]) -> None:
        """Appends the waits for `buckets`, oldest first, and the ops that must follow at once."""
        for bucket in sorted(set(buckets), key=self.started.__getitem__):
            self.order[Wait(bucket)] = None
            if bucket in self.holding:
                self.holding.remove(bucket)
            for member in bucket.members:
                del self.in_flight[member]
                for use in member.results[0].uses:
                    user = use.operation
                    if _follows_at_once(user, member) and self.deferred.pop(user, None):
                        self._place(user)


def _follows_at_once(op: Operation, collective: CommunicationOp) -> bool:
    """Returns whether `op` should run as soon as the result of `collective` has arrived.

    A store frees the result. An all-reduce after a reduce-scatter crosses ZeRO's groups, and is
    slow to finish.
    """
    return isinstance(op, StoreOp) or (
        isinstance(op, AllReduceOp) and isinstance(collective, ReduceScatterOp)
    )
