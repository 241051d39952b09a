"""What a step takes at least on a mesh, from a few sums over the one-device program."""

import math

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from shardir.dialects.aten.experts import ids_of
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.blocks.repetition import Repetition
from shardir.dialects.convention import convention_of
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.types import ITEM_SIZES, tensor_of
from shardir.dialects.module import entry_of
from shardir.dialects.settings import options_of
from shardir.dialects.sizes import estimate
from shardir.passes.cost import cluster_of, room_of
from shardir.passes.cost.communication import group_cost
from shardir.passes.cost.compute import is_product, unsplit_seconds
from shardir.passes.planning.bounds import StateFootprint
from shardir.session.meshes.candidates import batch_size, microbatches_on

_WITH_WEIGHTS = {"aten.mm": 0, "aten.addmm": 1, "aten.expert_mm": 0}
"""The products that a plan may split, each with the position of its rows."""

_LEFT_BY_FUSION = 0.3
"""The share of the other ops' time that is counted, since fused kernels save much of it."""

_BORDERS_PER_PRODUCT = 0.3
"""Under `tp`, a block's products share one all-reduce a pass, so each has at least this much."""


class Bounds:
    """Hopeful figures for each mesh: all work splits evenly, and nothing is computed twice."""

    def __init__(self, module: ModuleOp) -> None:
        """`module` must be ready for `plan`."""
        self._module = module
        self._options = options_of(module)
        self._cluster = cluster_of(module)
        self._room = room_of(module)
        self._footprint = StateFootprint(module)
        self._work = 0.0
        """The seconds of the whole step on one device, without launches."""
        self._borders = 0.0
        """The bytes of the activations that enter and leave the blocks which `tp` splits."""
        self._routed = 0.0
        """The bytes of the rows that go to experts and come back."""
        block = entry_of(module).body.block
        repetition = Repetition(block)
        self.ops = sum(map(repetition.count, block.ops))
        """The ops of the step, with every layer's."""
        self._routings: set[SSAValue] = set()
        self._passes = 2 if convention_of(module).training else 1
        for op in block.ops:
            if isinstance(op, AtenOp):
                self._add(op, times=repetition.count(op))

    def bytes(self, mesh: Mesh) -> float:
        """Returns the least that the state alone takes on a device."""
        zero = self._options.zero
        return self._footprint.least_bytes(mesh, 3 if zero is None else zero)

    def seconds(self, mesh: Mesh) -> float:
        """Returns the least time of a step."""
        stages = mesh.size_for(AxisRole.PIPELINE)
        tp = mesh.axes_for(AxisRole.TENSOR)
        own_share = _size(tp) / mesh.size  # of the tokens and the layers
        borders = self._all_reduce(mesh, tp, self._borders * own_share)
        # A plan may also leave the weights whole, and repeat the work on each rank of `tp`.
        busy = min(self._work / mesh.size + borders, self._work * own_share)
        ep = mesh.axes_for(AxisRole.EXPERT)
        busy += self._sending(ops.AllToAllOp, mesh, ep, self._routed * own_share)
        busy *= 1 + (stages - 1) / self._most_microbatches(mesh)
        gradients = self._gradient_seconds(mesh)
        return max(gradients, busy + (1 - self._cluster.overlap) * gradients)

    def _add(self, op: AtenOp, times: int) -> None:
        share = 1 if is_product(op) else _LEFT_BY_FUSION
        self._work += times * share * unsplit_seconds(op, self._cluster)
        if phase_of(op) != Phase.FORWARD or op.name not in _WITH_WEIGHTS:
            return
        rows = op.operands[_WITH_WEIGHTS[op.name]]
        narrow = min(_bytes(rows), _bytes(op.results[0]))
        self._borders += times * self._passes * _BORDERS_PER_PRODUCT * narrow
        if op.name == "aten.expert_mm" and ids_of(op) not in self._routings:
            self._routings.add(ids_of(op))
            self._routed += times * self._passes * 2 * _bytes(rows)

    def _most_microbatches(self, mesh: Mesh) -> float:
        """Returns the count that sets the pipeline's bubble."""
        if self._options.schedule in ("interleaved", "zero-bubble"):
            return math.inf
        rows = math.ceil(batch_size(self._module, dim=0) / mesh.size_for(AxisRole.DATA))
        return self._options.fixed_microbatches or microbatches_on(mesh, self._module) or rows

    def _gradient_seconds(self, mesh: Mesh) -> float:
        """Returns the time to reduce the gradients, and under ZeRO to gather the parameters."""
        data = mesh.axes_for(AxisRole.ZERO)
        copies_of_experts = tuple(axis for axis in data if not axis.has_role(AxisRole.EXPERT))
        seconds = 0.0
        for axes, of_experts in ((data, False), (copies_of_experts, True)):
            own = self._footprint.gradient_bytes(of_experts=of_experts) * _size(axes) / mesh.size
            seconds += self._all_reduce(mesh, axes, own)
        gathers_twice = self._options.zero == 3 or self._footprint.least_bytes(mesh, 2) > self._room
        return 1.5 * seconds if gathers_twice and not self._options.zero_group else seconds

    def _all_reduce(self, mesh: Mesh, axes: Axes, size: float) -> float:
        return 2 * self._sending(ops.AllReduceOp, mesh, axes, size)

    def _sending(self, kind: type[ops.CollectiveOp], mesh: Mesh, axes: Axes, size: float) -> float:
        """Returns the time for each rank along `axes` to send the others their parts of `size`."""
        sent = size * (1 - 1 / _size(axes))
        return group_cost(kind, mesh, axes, sent, self._cluster).transfer if sent else 0.0


def _size(axes: Axes) -> int:
    return math.prod(axis.size for axis in axes)


def _bytes(value: SSAValue) -> int:
    shape, dtype, _ = tensor_of(value)
    return math.prod(estimate(shape)) * ITEM_SIZES[dtype]
