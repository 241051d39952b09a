"""Predicts a step's time by simulating it.

Each rank computes in program order, beside one queue of collectives. Stages meet at their messages
and shared collectives, which gives a pipeline its bubbles.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.annotations import MICROBATCH
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.blocks.calls import is_block_call
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import layout_of, tensor_of
from shardir.dialects.module import return_of
from shardir.dialects.offload import HostCopy
from shardir.dialects.optim import FusedUpdateOp
from shardir.options.cluster import Cluster
from shardir.passes.cost.communication import collective_cost, exchange_cost, reshard_seconds
from shardir.passes.cost.compute import op_seconds, update_seconds
from shardir.passes.cost.memory import RankMemory
from shardir.passes.cost.programs import RankPrograms, sends
from shardir.passes.resharding import collectives_of


@dataclass
class Clock:
    """One rank's time, by what it went to. The rest of `now` is waiting for other stages."""

    now: float = 0
    compute: float = 0
    communication: float = 0
    """The part that computation does not hide."""
    link_free: float = 0
    """When the queue of collectives has sent all that it holds."""
    host_free: dict[type, float] = field(default_factory=dict)
    """The same for the copies to the host, and for those from it."""

    def work(self, seconds: float) -> None:
        """Advances by a stretch of computation."""
        self.now += seconds
        self.compute += seconds

    def stall(self, until: float) -> None:
        """Waits for communication that ends at `until`."""
        if until > self.now:
            self.communication += until - self.now
            self.now = until


class StageSpan(NamedTuple):
    """When one call of a stage function runs. `rank` is an index into `RankPrograms.ranks`."""

    rank: int
    function: str
    microbatch: int
    start: float
    end: float


class _Rendezvous(NamedTuple):
    """One run of a collective or a message. Each sender adds when it began, and when its data had
    left.
    """

    senders: int
    began: list[float]
    done: list[float]


class Timing:
    """Simulates the step on the ranks that stand for all, and holds the results."""

    def __init__(
        self, programs: RankPrograms, memories: Sequence[RankMemory], cluster: Cluster
    ) -> None:
        rendezvous: dict[Hashable, _Rendezvous] = {}
        ranks = [
            _RankSimulation(index, programs, memory, cluster, rendezvous)
            for index, memory in enumerate(memories)
        ]
        self.clocks = [Clock() for _ in ranks]
        self.ends: list[list[float]] = [[] for _ in ranks]
        """`ends[rank][i]` is the time after op `i` of that rank's entry function."""
        running = [
            rank.run(rank.program.entry, clock, ends)
            for rank, clock, ends in zip(ranks, self.clocks, self.ends, strict=True)
        ]
        self._interleave(running, rendezvous.values())
        self.spans = [span for rank in ranks for span in rank.spans]

    def _interleave(self, running: list[Iterator[bool]], transfers: Iterable[_Rendezvous]) -> None:
        """Lets each rank in turn go on until it needs a peer.

        In a program that has passed `verify-sharding`, one always can. Any other ends the
        simulation at its deadlock.
        """
        last_progress = None
        while running:
            progress = sum(map(len, self.ends)) + sum(len(each.done) for each in transfers)
            if progress == last_progress:
                return
            last_progress = progress
            running = [run for run in running if next(run, False)]


class _RankSimulation:
    """One rank's way through its program. All ranks share `rendezvous`."""

    def __init__(
        self,
        index: int,
        programs: RankPrograms,
        memory: RankMemory,
        cluster: Cluster,
        rendezvous: dict[Hashable, _Rendezvous],
    ) -> None:
        self.index = index
        self.programs = programs
        self.memory = memory
        self.cluster = cluster
        self.rendezvous = rendezvous
        self.program = memory.program
        self.spans: list[StageSpan] = []
        self._seen = Counter[Hashable]()
        self._started: dict[object, _Rendezvous] = {}
        """The transfer of each op that sends, and of each value that it has in flight."""
        self._timed_ops = cache(self._time_ops)
        self._transfer_seconds = cache(partial(transfer_seconds, cluster=cluster))
        self._callees: dict[FuncOp, Clock] = {}

    def run(self, function: FuncOp, clock: Clock, ends: list[float]) -> Iterator[bool]:
        """Advances `clock` over a function's ops, and appends the time after each to `ends`.

        It yields while it waits for a rank that has not got that far.
        """
        for op, seconds, only_computes in self._timed_ops(function):
            clock.work(seconds)
            if only_computes:
                ends.append(clock.now)
                continue
            if is_block_call(op):
                yield from self._run_layer(op, clock)
            elif isinstance(op, CallOp):
                self._call(op, clock)
            elif sends(op) or isinstance(op, ops.RecvOp):
                assert isinstance(op, ops.CommunicationOp | ExchangeOp)
                self._started |= dict.fromkeys((op, *op.results), self._start(op, clock))
            elif isinstance(op, HostCopy):
                self._started |= dict.fromkeys((op, op.result), self._copy(op, clock))
            if transfer := self._awaited(op):
                while len(transfer.done) < transfer.senders:
                    yield True
                clock.now = max(clock.now, *transfer.began)
                clock.stall(max(transfer.done))
            ends.append(clock.now)

    def _time_ops(self, function: FuncOp) -> list[tuple[Operation, float, bool]]:
        """Returns each op with its own time, and whether it neither calls, sends nor waits."""
        others = CallOp | ops.CommunicationOp | ops.WaitOp | ExchangeOp | HostCopy
        return [
            (
                op,
                0 if op in self.memory.constants else self._seconds(op),
                not isinstance(op, others),
            )
            for op in function.body.block.ops
        ]

    def _seconds(self, op: Operation) -> float:
        """Returns the time for which an op keeps the device busy, without waits and callees."""
        seconds = 2 * self.memory.copied.get(op, 0) / self.cluster.memory_bandwidth
        if isinstance(op, AtenOp):
            return seconds + op_seconds(op, self.cluster)
        if isinstance(op, FusedUpdateOp):
            return seconds + update_seconds(op, self.cluster)
        if isinstance(op, ExchangeOp) and not op.axes:
            return transfer_seconds(op, self.cluster)
        if isinstance(op, ops.SliceOp | ops.ToPartialOp | HostCopy):
            return seconds + self.cluster.launch
        return seconds

    def _run_layer(self, call: CallOp, clock: Clock) -> Iterator[bool]:
        """Runs a block function, whose transfers may end in the next call."""
        callee = self.program.callee(call)
        self._hand_over(call.operands, callee.args)
        yield from self.run(callee, clock, [])
        self._hand_over(return_of(callee).operands, call.results)

    def _hand_over(self, values: Sequence[SSAValue], to: Sequence[SSAValue]) -> None:
        pairs = zip(values, to, strict=True)
        self._started |= {new: self._started[old] for old, new in pairs if old in self._started}

    def _call(self, op: CallOp, clock: Clock) -> None:
        """Adds a callee's time. It stays within a stage, so it is simulated only once."""
        callee = self.program.callee(op)
        start = clock.now
        if callee not in self._callees:
            self._callees[callee] = Clock()
            next(self.run(callee, self._callees[callee], []), None)
        spent = self._callees[callee]
        clock.work(spent.compute)
        clock.stall(clock.now + spent.now - spent.compute)
        if (microbatch := MICROBATCH.get(op)) is not None:
            name = callee.sym_name.data
            self.spans.append(StageSpan(self.index, name, microbatch, start, clock.now))

    def _start(self, op: ops.CommunicationOp | ExchangeOp, clock: Clock) -> _Rendezvous:
        """Queues a transfer on this rank's link."""
        transfer = self._rendezvous_for(op)
        if not isinstance(op, ops.RecvOp):
            seconds = self._transfer_seconds(op)
            transfer.began.append(clock.now)
            clock.link_free = max(clock.now, clock.link_free) + seconds
            transfer.done.append(clock.link_free)
            if op.is_async or isinstance(op, ops.SendOp):
                # The part that the hardware cannot overlap holds up the computation.
                clock.stall(clock.now + seconds * (1 - self.cluster.overlap))
        return transfer

    def _copy(self, op: HostCopy, clock: Clock) -> _Rendezvous:
        """Queues a copy on the host's link, in the way that it goes."""
        start = max(clock.now, clock.host_free.get(type(op), 0))
        clock.host_free[type(op)] = start + self.cluster.host_seconds(tensor_of(op.result).bytes)
        return _Rendezvous(1, [clock.now], [clock.host_free[type(op)]])

    def _rendezvous_for(self, op: ops.CommunicationOp | ExchangeOp) -> _Rendezvous:
        """Returns the record that all ranks in this run of a transfer share.

        Each stage has its own copy of the op, so they find it by the op's types, and by how many
        like it have gone before.
        """
        if isinstance(op, ExchangeOp) or op.parent_op() is not self.program.entry:
            return _Rendezvous(1, [], [])
        source, target = op.layouts[0]
        is_message = isinstance(op, ops.SendOp | ops.RecvOp)
        senders = set(self.programs.holders(source))
        if not is_message:
            senders.update(self.programs.holders(target))
        kind = ops.SendOp if is_message else type(op), tuple(op.global_types)
        self._seen[kind] += 1
        return self.rendezvous.setdefault(
            (kind, self._seen[kind]), _Rendezvous(len(senders), [], [])
        )

    def _awaited(self, op: Operation) -> _Rendezvous | None:
        """Returns the transfer that must end before the op does, if there is one."""
        if isinstance(op, ops.WaitOp):
            return self._started.get(op.operands[0])
        is_blocking = (
            isinstance(op, ops.CommunicationOp | ExchangeOp | HostCopy) and not op.is_async
        )
        return self._started.get(op) if is_blocking and not isinstance(op, ops.SendOp) else None


def transfer_seconds(op: Operation, cluster: Cluster) -> float:
    """Returns the time of a reshard, of a collective that it lowers to, or of an exchange."""
    if isinstance(op, ExchangeOp):
        return sum(exchange_cost(op, cluster))
    if isinstance(op, ReshardOp):
        dtype = tensor_of(op.input).dtype
        return reshard_seconds(layout_of(op.input), layout_of(op.result), dtype, cluster)
    assert isinstance(op, ops.CollectiveOp)
    dtype = op.changes[0][0].dtype
    costs = [collective_cost(collective, dtype, cluster) for collective in collectives_of(op)]
    # The tensors of a bucket pay the latency once.
    return costs[0].latency + sum(cost.transfer for cost in costs)
