"""A step's time: each rank computes in program order, beside one queue of collectives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation

from shardir.cluster import Cluster
from shardir.dialects.aten.op import RuledOp
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.schedule import is_partial_in_time
from shardir.dialects.dist.types import is_tensor, layout_of, tensor_of
from shardir.passes.cost.communication import collective_cost, exchange_cost
from shardir.passes.cost.compute import op_seconds
from shardir.passes.cost.trace import Event, UnrolledStep
from shardir.passes.resharding import collectives_of, plan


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
    """One call of a function, on one of the trace's ranks."""

    rank: int
    function: str
    microbatch: int
    start: float
    end: float


class Timing:
    """The run of one function. `ends[rank][i]` is the time after its event `i`."""

    def __init__(self, trace: UnrolledStep, function: FuncOp, cluster: Cluster) -> None:
        self.trace, self.cluster = trace, cluster
        self.clocks = [Clock() for _ in trace.ranks]
        self.ends: list[list[float]] = [[] for _ in trace.ranks]
        self.spans: list[TimedCall] = []
        self.runs = Counter[Operation]()
        """How often each op that communicates runs."""
        self._in_flight: dict[Hashable, tuple[float, float]] = {}
        self._callees: dict[Operation, tuple[Timing, tuple[int, ...], float]] = {}
        for event in trace.events(function):
            self._run(event)
            for ends, clock in zip(self.ends, self.clocks, strict=True):
                ends.append(clock.now)

    def _run(self, event: Event) -> None:
        op = event.op
        if isinstance(op, RuledOp):
            self._work(self.trace.holders(layout_of(op.results[0])), op_seconds(op, self.cluster))
        elif isinstance(op, CallOp):
            self._call(op, event.microbatch)
        elif isinstance(op, ops.WaitOp | ops.RecvOp):
            self._arrive(event)
        elif isinstance(op, ops.CommunicationOp):
            self._communicate(event, op.is_async or isinstance(op, ops.SendOp))
        elif isinstance(op, ExchangeOp) and op.axes:
            self._communicate(event, op.is_async)
        elif isinstance(op, ReshardOp) and any(
            step.axes for step in plan(*map(layout_of, (*op.operands, *op.results)))
        ):
            self._communicate(event, False)
        elif isinstance(op, ops.CollectiveOp | ReshardOp | ExchangeOp):
            self._work(self.trace.holders(layout_of(op.results[0])), transfer_seconds(op, self.cluster))

    def _work(self, ranks: tuple[int, ...], seconds: float) -> None:
        for rank in ranks:
            self.clocks[rank].work(seconds)

    def _communicate(self, event: Event, is_async: bool) -> None:
        self.runs[event.op] += 1
        seconds, clocks = (
            transfer_seconds(event.op, self.cluster),
            [self.clocks[r] for r in self.trace.runners(event.op)],
        )
        began = max(clock.now for clock in clocks)
        done = max(began, *(clock.link_free for clock in clocks)) + seconds
        self._in_flight[event.outputs[0]] = began, done
        for clock in clocks:
            clock.link_free = done
            if is_async:
                clock.stall(clock.now + seconds * (1 - self.cluster.overlap))
            else:
                clock.now = began
                clock.stall(done)

    def _arrive(self, event: Event) -> None:
        began, done = self._in_flight[event.outputs[0]] = self._in_flight.get(event.inputs[0], (0, 0))
        if not (isinstance(event.op, ops.RecvOp) and event.op.is_async):
            for rank in self.trace.holders(layout_of(event.op.results[0])):
                self.clocks[rank].now = max(self.clocks[rank].now, began)
                self.clocks[rank].stall(done)

    def _call(self, op: CallOp, microbatch: int) -> None:
        if op not in self._callees:
            inner = Timing(self.trace, self.trace.callee(op), self.cluster)
            summed = sum(tensor_of(v).bytes for v in op.results if is_tensor(v) and is_partial_in_time(layout_of(v)))
            busy = tuple(rank for rank, clock in enumerate(inner.clocks) if clock.now)
            self._callees[op] = inner, busy, 3 * summed / self.cluster.memory_bandwidth
        inner, busy, accumulation = self._callees[op]
        self.runs.update(inner.runs)
        for rank in busy:
            clock, spent = self.clocks[rank], inner.clocks[rank]
            start = clock.now
            clock.work(spent.compute + (accumulation if microbatch else 0))
            clock.stall(clock.now + spent.now - spent.compute)
            self.spans.append(TimedCall(rank, op.callee.root_reference.data, microbatch, start, clock.now))


def transfer_seconds(op: Operation, cluster: Cluster) -> float:
    """The time of a reshard, of one of the collectives that it lowers to, or of an exchange."""
    if isinstance(op, ExchangeOp):
        return sum(exchange_cost(op, cluster))
    if not isinstance(op, ops.CollectiveOp):
        source, target = tensor_of(op.operands[0]), layout_of(op.results[0])
        return sum(
            sum(collective_cost(step, source.dtype, cluster)) for step in plan(layout_of(op.operands[0]), target)
        )
    dtype = op.changes[0][0].dtype
    costs = [collective_cost(step, dtype, cluster) for step in collectives_of(op)]
    return costs[0].latency + sum(cost.transfer for cost in costs)
