"""Decides which stage each op and state belongs to, once the forward ops are cut."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence

from xdsl.ir import Operation

from shardir.dialects.annotations import REPLICATED
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, origin_of, phase_of
from shardir.dialects.dist.state import LoadOp, StateOp, StoreOp
from shardir.passes.dataflow import consumers, producers
from shardir.passes.pipelining.cuts import StageCut
from shardir.passes.sharding.views import is_view

WEIGHT_ROLES = ("parameter", "master")
"""The roles of the states that a model computes with as weights."""


class StagePlacement:
    """Assigns the forward and backward ops of a step, and its states, to stages.

    A floating op is computed on every stage that needs it. It only views a parameter, or it depends
    on no parameter and is not random, as masks and position tables are. Every other op has one
    stage, its home.
    """

    def __init__(self, ops: Sequence[Operation], states: Mapping[str, StateOp]) -> None:
        self.states = states
        self.ops = [
            op
            for op in ops
            if op.results and (isinstance(op, LoadOp) or phase_of(op) != Phase.UPDATE)
        ]
        """The loads, and the ops of the forward and the backward pass."""
        self.forward = [
            op for op in self.ops if phase_of(op) == Phase.FORWARD and not isinstance(op, LoadOp)
        ]
        self.weights = _weights_read(self.ops, states)
        """The parameters that each op reads."""
        self.floating: set[Operation] = set()
        for op in self.ops:
            follows_operands = self.floating.issuperset(producers(op)) and not _is_random(op)
            if op not in self.weights and (follows_operands or uses_shared_generator(op)):
                self.floating.add(op)

    def stages(self, cuts: Sequence[StageCut]) -> dict[Operation, set[int]]:
        """Returns the stages on which each op runs, or for a load, those that need it."""
        homes = self._homes(cuts)
        stages: dict[Operation, set[int]] = {}
        for op in reversed(self.ops):
            users = consumers(op) if op in self.floating else []
            stages[op] = {stage for user in users for stage in stages.get(user, ())}
            if not stages[op] and not isinstance(op, LoadOp):
                stages[op] = {homes[op]}
        return stages

    def state_stages(self, stages: Mapping[Operation, set[int]]) -> dict[str, int | None]:
        """Returns the stage that holds each state, or None if all do.

        Counters, and buffers that several stages only read, are on all. Other state is on the first
        stage that uses it, unused state is with the parameter before it, and optimizer state is
        with its parameter.
        """
        readers, writers = self._readers_and_writers(stages)
        homes: dict[str, int | None] = {}
        previous = 0
        for name, state in self.states.items():
            users = readers.get(name) or writers.get(name, set())
            home = min(users, default=previous)
            if state.role == "parameter":
                homes[name] = home
                previous = home
            elif state.role == "counter" or (len(users) > 1 and name not in writers):
                homes[name] = None
            else:
                homes[name] = home
        return {
            name: homes.get(state.of or name, homes[name]) for name, state in self.states.items()
        }

    def _readers_and_writers(
        self, stages: Mapping[Operation, set[int]]
    ) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
        """Returns the stages that read each state, and those that write it."""
        readers = defaultdict[str, set[int]](set)
        writers = dict[str, set[int]]()
        for op in self.ops:
            if isinstance(op, LoadOp):
                readers[op.symbol] |= stages[op]
            for user in consumers(op):
                if isinstance(user, StoreOp):
                    writers[user.symbol] = stages[op]
        return readers, writers

    def _homes(self, cuts: Sequence[StageCut]) -> dict[Operation, int]:
        """Returns each op's own stage. A forward op's follows from its place among the cuts."""
        starts = [cut.start for cut in cuts]
        homes = {op: bisect_right(starts, index) for index, op in enumerate(self.forward)}
        by_source: defaultdict[object, set[int]] = defaultdict(set)
        for op, stage in homes.items():
            by_source[_source_of(op)].add(stage)
        for op in self.ops:
            if op not in homes and not isinstance(op, LoadOp):
                homes[op] = self._backward_home(
                    op, homes, by_source[_source_of(op)], last=len(cuts)
                )
        return homes

    def _backward_home(
        self, op: Operation, homes: Mapping[Operation, int], same_source: set[int], last: int
    ) -> int:
        """Returns the stage of the forward op that `op` differentiates.

        That op has the same module and source line. If such ops ran on several stages
        (`same_source`), the saved activations that `op` reads decide. Gradients must only flow to
        earlier stages, or no schedule could run them.
        """
        sources = [
            source for source in producers(op) if source in homes and source not in self.floating
        ]
        activations = {homes[source] for source in sources if phase_of(source) == Phase.FORWARD}
        gradients = [homes[source] for source in sources if phase_of(source) != Phase.FORWARD]
        latest = min(gradients, default=last)
        for candidates in (same_source & activations, same_source, activations):
            if allowed := [stage for stage in candidates if stage <= latest]:
                return max(allowed)
        return latest


def _weights_read(
    ops: Sequence[Operation], states: Mapping[str, StateOp]
) -> dict[Operation, list[StateOp]]:
    """Returns the parameters of each op that computes with some, directly or through views."""
    views: dict[Operation, StateOp] = {}
    readers: dict[Operation, list[StateOp]] = {}
    for op in ops:
        read = [views[source] for source in producers(op) if source in views]
        if isinstance(op, LoadOp) and states[op.symbol].role in WEIGHT_ROLES:
            views[op] = states[op.symbol]
        elif read and is_view(op):
            views[op] = read[0]
        elif read:
            readers[op] = read
    return readers


def _source_of(op: Operation) -> object:
    """Returns an op's module and source line, which a backward op shares with its forward op."""
    return origin_of(op)[1:]


def uses_shared_generator(op: Operation) -> bool:
    """Returns whether `op` is a random op under rng="exact".

    All ranks run such an op, so that their generators stay in step.
    """
    return isinstance(op, AtenOp) and op.is_random and REPLICATED.get(op, False)


def _is_random(op: Operation) -> bool:
    return isinstance(op, AtenOp) and op.is_random
