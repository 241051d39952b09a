"""What one step of a compiled program is predicted to take."""

from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from shardir.cluster import Cluster
from shardir.dialects.compile_stage import is_localized
from shardir.dialects.dist.collectives import CollectiveOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.types import ITEM_SIZES, is_tensor, tensor_of
from shardir.dialects.module import mesh_of, return_of
from shardir.dialects.settings import options_of
from shardir.errors import ShardirError
from shardir.passes.cost.communication import collective_cost
from shardir.passes.cost.heap import KINDS, Usage
from shardir.passes.cost.memory import RankMemory, moments_outside
from shardir.passes.cost.programs import Programs
from shardir.passes.cost.timing import Timing
from shardir.passes.resharding import Collective, bytes_sent, plan


class Estimate:
    """Each figure is worked out when it is first asked for, so the module must not change until then."""

    def __init__(self, module: ModuleOp, cluster: Cluster) -> None:
        self.module, self.cluster, self.programs = module, cluster, Programs(module)

    @cached_property
    def memories(self) -> list[RankMemory]:
        """For each of the ranks that stand for all."""
        return [
            RankMemory(program, self.cluster.pack_limit, moments_outside(self.module, program.coords))
            for program in self.programs.local
        ]

    @cached_property
    def timing(self) -> Timing:
        return Timing(self.programs, self.memories, self.cluster)

    @cached_property
    def epilogue(self) -> list[tuple[Collective, str]]:
        """The collectives that gather the results on every rank, each with its dtype."""
        results = (tensor_of(value) for value in return_of(self.programs.entry).operands if is_tensor(value))
        return [
            (step, dtype)
            for shape, dtype, layout in results
            for step in (plan(layout, Layout.replicated(layout.mesh, shape)) if layout else ())
        ]

    @property
    def seconds(self) -> float:
        gathering = sum(sum(collective_cost(step, dtype, self.cluster)) for step, dtype in self.epilogue)
        return max(clock.now for clock in self.timing.clocks) + gathering + self.cluster.overhead

    @cached_property
    def peaks(self) -> list[Usage]:
        return [memory.peak for memory in self.memories]

    @property
    def memory(self) -> dict[str, int]:
        """The bytes of each kind on the fullest rank, at its peak."""
        return dict(zip(KINDS, max(self.peaks, key=sum), strict=True))

    @property
    def peak_bytes(self) -> int:
        return max(map(sum, self.peaks))

    def bytes_sent(self, rank: int) -> float:
        """What one rank sends in a step. Reductions count as a ring would send them."""
        count = mesh_of(self.module).size_of(MICROBATCH_AXIS)
        collectives = [(op, runs) for op, runs in self.programs.runs.items() if isinstance(op, CollectiveOp)]
        within = sum(bytes_sent(op, rank, run % count) for op, runs in collectives for run in range(runs))
        within += sum(runs * op.sent_bytes for op, runs in self.programs.runs.items() if isinstance(op, ExchangeOp))
        return within + sum(step.sent(rank) * ITEM_SIZES[dtype] for step, dtype in self.epilogue)


def cluster_of(module: ModuleOp) -> Cluster:
    """The cluster in the module's options, or else H100 nodes."""
    return Cluster.of(options_of(module).cluster)


def room_of(module: ModuleOp) -> int:
    """The bytes that a device may use: `memory_limit`, or else all that it has."""
    return options_of(module).memory_limit or int(cluster_of(module).memory)


def estimate(module: ModuleOp, cluster: Cluster | None = None) -> Estimate:
    """Predicts the time and memory of a program for all ranks, once `insert-reshards` has run.

    It costs the program that each stage's first rank really runs, after `localize` and `fuse`. Reshards that are not
    lowered yet count as blocking.
    """
    if is_localized(module):
        raise ShardirError("costs are predicted from the program for all ranks; leave out localize")
    return Estimate(module, cluster or cluster_of(module))
