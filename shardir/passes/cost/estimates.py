"""What one step of a compiled program is predicted to take."""

from functools import cached_property
from itertools import chain

from xdsl.dialects.builtin import ModuleOp

from shardir.cluster import Cluster
from shardir.dialects.compile_stage import is_localized
from shardir.dialects.dist.collectives import CollectiveOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import ITEM_SIZES, is_tensor, tensor_of
from shardir.dialects.module import return_of
from shardir.dialects.settings import options_of
from shardir.errors import ShardirError
from shardir.passes.cost.communication import collective_cost
from shardir.passes.cost.memory import KINDS, Usage, usage_over_step
from shardir.passes.cost.timing import Timing
from shardir.passes.cost.trace import UnrolledStep
from shardir.passes.resharding import Collective, bytes_sent, plan


class Estimate:
    """Each figure is worked out when it is first asked for, so the module must not change until then."""

    def __init__(self, module: ModuleOp, cluster: Cluster) -> None:
        self.module, self.cluster, self.trace = module, cluster, UnrolledStep(module)

    @cached_property
    def timing(self) -> Timing:
        return Timing(self.trace, self.trace.entry, self.cluster)

    @cached_property
    def usage(self) -> list[list[list[Usage]]]:
        """For each of the trace's ranks, and each event of the step."""
        return [usage_over_step(self.module, self.trace, coords) for coords in self.trace.ranks]

    @cached_property
    def epilogue(self) -> list[tuple[Collective, str]]:
        """The collectives that gather the results on every rank, each with its dtype."""
        results = (tensor_of(value) for value in return_of(self.trace.entry).operands if is_tensor(value))
        return [
            (step, dtype)
            for shape, dtype, layout in results
            for step in (plan(layout, Layout.replicated(layout.mesh, shape)) if layout else ())
        ]

    @property
    def seconds(self) -> float:
        gathering = sum(sum(collective_cost(step, dtype, self.cluster)) for step, dtype in self.epilogue)
        return max(clock.now for clock in self.timing.clocks) + gathering

    @cached_property
    def peaks(self) -> list[Usage]:
        return [max(chain.from_iterable(events), key=sum) for events in self.usage]

    @property
    def memory(self) -> dict[str, int]:
        """The bytes of each kind on the fullest rank, at its peak."""
        return dict(zip(KINDS, max(self.peaks, key=sum), strict=True))

    @property
    def peak_bytes(self) -> int:
        return max(map(sum, self.peaks))

    def bytes_sent(self, rank: int) -> float:
        """What one rank sends in a step. Reductions count as a ring would send them."""
        steps = [(op, runs) for op, runs in self.timing.runs.items() if isinstance(op, CollectiveOp)]
        within = sum(bytes_sent(op, rank, microbatch) for op, runs in steps for microbatch in range(runs))
        within += sum(runs * op.sent_bytes for op, runs in self.timing.runs.items() if isinstance(op, ExchangeOp))
        return within + sum(step.sent(rank) * ITEM_SIZES[dtype] for step, dtype in self.epilogue)


def cluster_of(module: ModuleOp) -> Cluster:
    """The cluster in the module's options, or else H100 nodes."""
    return Cluster.of(options_of(module).cluster)


def estimate(module: ModuleOp, cluster: Cluster | None = None) -> Estimate:
    """Predicts the time and memory of a program for all ranks, once `insert-reshards` has run.

    Reshards that are not lowered yet count as blocking.
    """
    if is_localized(module):
        raise ShardirError("costs are predicted from the program for all ranks; leave out localize")
    return Estimate(module, cluster or cluster_of(module))
