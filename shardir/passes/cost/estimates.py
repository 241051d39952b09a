"""Predicts the time and the memory of one step of a compiled program."""

from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.compile_stage import is_localized
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.collectives import CollectiveOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.types import ITEM_SIZES, is_tensor, tensor_of
from shardir.dialects.module import mesh_of, return_of
from shardir.dialects.offload import OffloadOp, offloaded
from shardir.dialects.settings import options_of
from shardir.options.cluster import Cluster
from shardir.passes.cost.communication import collective_cost
from shardir.passes.cost.footprints import is_stored
from shardir.passes.cost.heap import KINDS, Usage
from shardir.passes.cost.memory import RankMemory
from shardir.passes.cost.outside import OutsideUpdate
from shardir.passes.cost.programs import RankPrograms
from shardir.passes.cost.timing import Timing
from shardir.passes.resharding import Collective, bytes_sent, plan
from shardir.support.errors import ShardirError


class Estimate:
    """The predictions for one step, which `estimate` returns.

    Each figure is worked out when it is first asked for, so the module must not change until then.
    """

    def __init__(self, module: ModuleOp, cluster: Cluster) -> None:
        self.module = module
        self.cluster = cluster
        self.programs = RankPrograms(module)

    @cached_property
    def memories(self) -> list[RankMemory]:
        """The memory over the step, for each rank of `programs.ranks`."""
        pack_limit = self.cluster.pack_limit
        return [
            RankMemory(program, pack_limit, OutsideUpdate.of(self.module, program.coords))
            for program in self.programs.local
        ]

    @cached_property
    def timing(self) -> Timing:
        return Timing(self.programs, self.memories, self.cluster)

    @cached_property
    def epilogue(self) -> list[tuple[Collective, str]]:
        """The collectives that gather the results on every rank, each with its dtype."""
        results = map(tensor_of, filter(is_tensor, return_of(self.programs.entry).operands))
        return [
            (step, dtype)
            for shape, dtype, layout in results
            for step in (plan(layout, Layout.replicated(layout.mesh, shape)) if layout else ())
        ]

    @property
    def seconds(self) -> float:
        """The time of a step, until the slowest rank has its results."""
        costs = (collective_cost(step, dtype, self.cluster) for step, dtype in self.epilogue)
        gathering = sum(map(sum, costs))
        busy = max(clock.now for clock in self.timing.clocks)
        return busy + gathering + self._offloaded_update_seconds + self.cluster.overhead

    @property
    def _offloaded_update_seconds(self) -> float:
        """The time in which an optimizer outside the program fetches its state and writes it back."""
        is_outside = convention_of(self.module).gradients and "optimizer" in offloaded(self.module)
        size = max(memory.on_host for memory in self.memories) if is_outside else 0
        return 2 * self.cluster.host_seconds(size)

    @cached_property
    def peaks(self) -> list[Usage]:
        """The bytes of each kind at the peak, for each rank of `programs.ranks`."""
        return [memory.peak for memory in self.memories]

    @property
    def memory(self) -> dict[str, int]:
        """The bytes of each kind on the fullest rank, at its peak."""
        return dict(zip(KINDS, max(self.peaks, key=sum), strict=True))

    @property
    def peak_bytes(self) -> int:
        """The most memory that any rank holds at once."""
        return max(map(sum, self.peaks))

    @property
    def host_bytes(self) -> int:
        """The most pinned memory of the host that any rank needs: its state, and all that it sends."""
        kept = (
            op
            for op in self.programs.runs
            if isinstance(op, OffloadOp) and not is_stored(op.result)
        )
        passing = sum(tensor_of(op.result).max_bytes * self.programs.runs[op] for op in kept)
        return max(memory.on_host for memory in self.memories) + passing // len(self.memories)

    def bytes_sent(self, rank: int) -> float:
        """Returns what one rank sends in a step. Reductions count as a ring would send them."""
        microbatches = mesh_of(self.module).size_of(MICROBATCH_AXIS)
        total = 0
        for op, runs in self.programs.runs.items():
            if isinstance(op, CollectiveOp):
                total += sum(bytes_sent(op, rank, run % microbatches) for run in range(runs))
            elif isinstance(op, ExchangeOp):
                total += runs * op.sent_bytes
        return total + sum(step.sent(rank) * ITEM_SIZES[dtype] for step, dtype in self.epilogue)


def cluster_of(module: ModuleOp) -> Cluster:
    """Returns the cluster in the module's options, or else H100 nodes."""
    return Cluster.of(options_of(module).cluster)


def room_of(module: ModuleOp) -> int:
    """Returns the bytes that a device may use: `memory_limit`, or else all that it has."""
    return options_of(module).memory_limit or int(cluster_of(module).memory)


def estimate(module: ModuleOp, cluster: Cluster | None = None) -> Estimate:
    """Predicts the time and memory of a program for all ranks, once `insert-reshards` has run.

    It costs the program that each stage's first rank really runs, after `localize` and `fuse`.
    Reshards that are not lowered yet count as blocking.
    """
    if is_localized(module):
        raise ShardirError("costs are predicted from the program for all ranks; leave out localize")
    return Estimate(module, cluster or cluster_of(module))
