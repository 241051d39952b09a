"""A step's time: each rank computes in program order, beside one queue of collectives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation

from shardir.cluster import Cluster
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.attributes import from_attr
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import layout_of, tensor_of
from shardir.dialects.optim import FusedUpdateOp
from shardir.passes.cost.communication import collective_cost, exchange_cost, reshard_seconds
from shardir.passes.cost.compute import op_seconds, update_seconds
from shardir.passes.cost.memory import RankMemory
from shardir.passes.cost.programs import Programs, sends
from shardir.passes.resharding import collectives_of


@dataclass
class Clock:
    """One rank's time, by what it went to. The rest of `now` is waiting for other stages."""

    now: float = 0
    compute: float = 0
    communication: float = 0
    """The part that computation does not hide."""
    link_free: float = 0

    def work(self, seconds: float) -> None:
        self.now += seconds
        self.compute += seconds

    def stall(self, until: float) -> None:
        if until > self.now:
            self.communication += until - self.now
            self.now = until


class TimedCall(NamedTuple):
    """One call of a stage function, on one of the ranks that stand for all."""

    rank: int
    function: str
    microbatch: int
    start: float
    end: float


class _Meeting(NamedTuple):
    """One run of a collective or a message. Each sender adds when it began, and when its data had left."""

    senders: int
    began: list[float]
    done: list[float]


class Timing:
    """`ends[rank][i]` is the time after op `i` of that rank's entry function."""

    def __init__(self, programs: Programs, memories: Sequence[RankMemory], cluster: Cluster) -> None:
        meetings: dict[Hashable, _Meeting] = {}
        ranks = [_Rank(index, programs, memory, cluster, meetings) for index, memory in enumerate(memories)]
        self.clocks = [Clock() for _ in ranks]
        self.ends: list[list[float]] = [[] for _ in ranks]
        running = [rank.run(rank.program.entry, self.clocks[i], self.ends[i]) for i, rank in enumerate(ranks)]
        # Each rank goes on until it needs a peer. In a program that has passed `verify-sharding`, one always can.
        progress = None
        while running and progress != (progress := self._progress(meetings.values())):
            running = [run for run in running if next(run, False)]
        self.spans = [span for rank in ranks for span in rank.spans]

    def _progress(self, meetings: Iterable[_Meeting]) -> int:
        return sum(map(len, self.ends)) + sum(len(meeting.done) for meeting in meetings)


class _Rank:
    def __init__(
        self, index: int, programs: Programs, memory: RankMemory, cluster: Cluster, meetings: dict[Hashable, _Meeting]
    ) -> None:
        self.index, self.programs, self.memory, self.cluster, self.meetings = index, programs, memory, cluster, meetings
        self.program = memory.program
        self.spans: list[TimedCall] = []
        self._seen = Counter[Hashable]()
        self._started: dict[object, _Meeting] = {}
        self._callees: dict[FuncOp, Clock] = {}

    def run(self, function: FuncOp, clock: Clock, ends: list[float]) -> Iterator[bool]:
        """Yields while it waits for a rank that has not got that far."""
        for op in function.body.block.ops:
            if op not in self.memory.constants:
                clock.work(self._seconds(op))
            if isinstance(op, CallOp):
                self._call(op, clock)
            elif sends(op) or isinstance(op, ops.RecvOp):
                assert isinstance(op, ops.CommunicationOp | ExchangeOp)
                self._started[op] = self._start(op, clock)
            if meeting := self._awaited(op):
                while len(meeting.done) < meeting.senders:
                    yield True
                clock.now = max(clock.now, *meeting.began)
                clock.stall(max(meeting.done))
            ends.append(clock.now)

    def _seconds(self, op: Operation) -> float:
        seconds = 2 * self.memory.copied.get(op, 0) / self.cluster.memory_bandwidth
        if isinstance(op, AtenOp):
            return seconds + op_seconds(op, self.cluster)
        if isinstance(op, FusedUpdateOp):
            return seconds + update_seconds(op, self.cluster)
        if isinstance(op, ExchangeOp) and not op.axes:
            return transfer_seconds(op, self.cluster)
        return seconds + self.cluster.launch * isinstance(op, ops.SliceOp | ops.ToPartialOp)

    def _call(self, op: CallOp, clock: Clock) -> None:
        """A function stays within a stage, so it takes the same time at each call."""
        callee, start = self.program.callee(op), clock.now
        if callee not in self._callees:
            self._callees[callee] = Clock()
            next(self.run(callee, self._callees[callee], []), None)
        spent = self._callees[callee]
        clock.work(spent.compute)
        clock.stall(clock.now + spent.now - spent.compute)
        if (microbatch := op.attributes.get("microbatch")) is not None:
            self.spans.append(TimedCall(self.index, callee.sym_name.data, from_attr(microbatch), start, clock.now))

    def _start(self, op: ops.CommunicationOp | ExchangeOp, clock: Clock) -> _Meeting:
        meeting = self._meeting(op)
        if not isinstance(op, ops.RecvOp):
            seconds = transfer_seconds(op, self.cluster)
            meeting.began.append(clock.now)
            clock.link_free = max(clock.now, clock.link_free) + seconds
            meeting.done.append(clock.link_free)
            if op.is_async or isinstance(op, ops.SendOp):
                clock.stall(clock.now + seconds * (1 - self.cluster.overlap))
        return meeting

    def _meeting(self, op: ops.CommunicationOp | ExchangeOp) -> _Meeting:
        """Ranks of several stages find theirs by the op's types, and by how many like it have gone before."""
        if isinstance(op, ExchangeOp) or op.parent_op() is not self.program.entry:
            return _Meeting(1, [], [])
        source, target = op.layouts[0]
        is_message = isinstance(op, ops.SendOp | ops.RecvOp)
        senders = {*self.programs.holders(source), *(() if is_message else self.programs.holders(target))}
        kind = is_message or type(op), tuple(op.global_types)
        self._seen[kind] += 1
        return self.meetings.setdefault((kind, self._seen[kind]), _Meeting(len(senders), [], []))

    def _awaited(self, op: Operation) -> _Meeting | None:
        if isinstance(op, ops.WaitOp):
            return self._started.get(op.operands[0].owner)
        is_blocking = isinstance(op, ops.CommunicationOp | ExchangeOp) and not op.is_async
        return self._started.get(op) if is_blocking and not isinstance(op, ops.SendOp) else None


def transfer_seconds(op: Operation, cluster: Cluster) -> float:
    """Of a reshard, of one of the collectives that it lowers to, or of an exchange."""
    if isinstance(op, ExchangeOp):
        return sum(exchange_cost(op, cluster))
    if isinstance(op, ReshardOp):
        return reshard_seconds(layout_of(op.input), layout_of(op.result), tensor_of(op.input).dtype, cluster)
    assert isinstance(op, ops.CollectiveOp)
    costs = [collective_cost(collective, op.changes[0][0].dtype, cluster) for collective in collectives_of(op)]
    return costs[0].latency + sum(cost.transfer for cost in costs)
