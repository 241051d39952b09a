"""The pass that keeps on the host what the backward pass needs of the forward."""

from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.calls import SeedOp
from shardir.dialects.compile_stage import record_of
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.routing import RouteOp, is_ragged
from shardir.dialects.dist.schedule import is_pipelined
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import steps_of
from shardir.dialects.offload import HostCopy
from shardir.dialects.settings import update_options
from shardir.passes.offloading.rerouting import Rerouting
from shardir.passes.sharding.checks import require_reshards
from shardir.passes.sharding.views import is_view
from shardir.passes.training.repeating import stays_on_stage

SMALL_SHARE = 1 / 32
"""A tensor under this share of the typical saved one is not worth a copy."""


@dataclass(frozen=True)
class OffloadActivations(ModulePass):
    """Copies to the host each value that the forward pass saves, and back for the backward pass.

    Needs `insert-reshards`, and acts if `offload` has "activations". A value is fetched right before
    the backward pass first reads it. Small ones stay, such as a norm's statistics, and so do tokens
    that were dispatched to experts.
    """

    name = "offload-activations"

    offload: tuple[str, ...] | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kinds = update_options(op, offload=self.offload).offload or ()
        if "activations" not in kinds or record_of(op).placed or is_pipelined(op):
            return
        require_reshards(op)
        for step in steps_of(op)[:1]:
            block = step.body.block
            forward = (each for each in block.ops if phase_of(each) == Phase.FORWARD)
            values = [x for each in forward for x in each.results if can_offload(x)]
            sizes = sorted(tensor_of(value).max_bytes for value in values)
            least = SMALL_SHARE * sizes[len(sizes) // 2] if sizes else 0
            offload_values(block, [x for x in values if tensor_of(x).max_bytes >= least])


def can_offload(value: SSAValue) -> bool:
    """Returns whether a value has memory of its own, of the size that its type says."""
    op = value.owner
    return not (is_view(op) or is_ragged(value) or isinstance(op, LoadOp | RouteOp | HostCopy))


def offload_values(block: Block, values: Iterable[SSAValue]) -> None:
    """Has the backward phase fetch these values of the forward phase from the host."""
    positions = {op: index for index, op in enumerate(block.ops)}
    for value in values:
        rerouting = Rerouting(value, positions)
        readers = [op for op in rerouting.readers if _needs_it_later(op, value)]
        rerouting.send_away(readers, share=lambda _: None)


def _needs_it_later(op: Operation, value: SSAValue) -> bool:
    is_backward = phase_of(op) == Phase.BACKWARD and not isinstance(op, SeedOp)
    return is_backward and bool(op.results) and stays_on_stage(value, op)
