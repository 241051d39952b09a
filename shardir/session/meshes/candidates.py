"""The meshes that are worth trying for a program, and moving the program onto one."""

import math
from collections.abc import Iterator
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import divisors
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.types import is_tensor, tensor_of
from shardir.dialects.module import entry_of, mesh_of, replace_mesh, states_of
from shardir.dialects.settings import options_of
from shardir.dialects.sizes import estimate
from shardir.frontend.inputs import default_layout
from shardir.options.definitions import Options
from shardir.passes.cost import cluster_of
from shardir.passes.sharding.experts import stacked_experts
from shardir.support.errors import ShardirError

MAX_STAGES = 16

_MICROBATCHES_PER_STAGE = 4


def data_parallel(devices: int) -> Mesh:
    """Returns the mesh that a model is traced for, while the real one is open."""
    return Mesh(pp=1, dp=devices, tp=1)


def refuse_options_of_one_mesh(options: Options, way_out: str = ", or pass a mesh") -> None:
    """Raises if an option names an axis or a stage, and so cannot hold for every candidate."""
    given = {
        "inputs": options.inputs,
        "stages": options.stages,
        "context_parallel": options.context_parallel,
        "a dict plan": not isinstance(options.plan or "", str),
    }
    if names := [name for name, is_given in given.items() if is_given]:
        raise ShardirError(f"{names[0]} belongs to one mesh; leave it out{way_out}")


def meshes_for(module: ModuleOp, max_pp: int) -> Iterator[Mesh]:
    """Yields meshes of as many ranks as the module's. `tp` is last, to stay within a node.

    The module must have been through `capture-experts`.
    """
    devices = mesh_of(module).size
    node_size = cluster_of(module).node_size
    experts = _expert_count(module)
    rows = batch_size(module, dim=0)
    for tp in divisors(devices):
        for pp in divisors(devices // tp):
            left = devices // tp // pp
            data = max(count for count in divisors(left) if count <= rows)
            cp = left // data
            if pp > max_pp or cp > batch_size(module, dim=1):
                continue
            inner: dict[str, Any] = {"cp": cp, "tp": tp} if cp > 1 else {"tp": tp}
            yield Mesh(pp=pp, dp=data, **inner)

            sizes = divisors(math.gcd(data, experts))
            largest_in_node = max((ep for ep in sizes if ep * tp <= node_size), default=1)
            for ep in sorted({largest_in_node, sizes[-1]} - {1}):
                yield Mesh(pp=pp, dp=data // ep, ep=ep, **inner)


def move_to(module: ModuleOp, mesh: Mesh) -> None:
    """Puts a program in which only the inputs have layouts on another mesh."""
    replace_mesh(module, mesh, lambda layout: default_layout(mesh, layout.shape))


def microbatches_on(mesh: Mesh, module: ModuleOp) -> int | None:
    """Returns the microbatches for a mesh with stages, unless the user has set that option."""
    stages = mesh.size_for(AxisRole.PIPELINE)
    if stages == 1 or options_of(module).microbatches is not None:
        return None
    own_rows = math.ceil(batch_size(module, dim=0) / mesh.size_for(AxisRole.DATA))
    return max(count for count in divisors(own_rows) if count <= _MICROBATCHES_PER_STAGE * stages)


def batch_size(module: ModuleOp, dim: int) -> int:
    """Returns the largest size that an input has in `dim`, and at least 1."""
    shapes = (estimate(tensor_of(x).shape) for x in entry_of(module).args if is_tensor(x))
    return max([1, *(int(shape[dim]) for shape in shapes if len(shape) > dim)])


def _expert_count(module: ModuleOp) -> int:
    """Returns what `ep` must divide for all ranks to hold as many experts: 1 for a dense model."""
    states = states_of(module)
    stacks = stacked_experts(module).items()
    return math.gcd(*(states[name].tensor.shape[dim] for name, dim in stacks)) or 1
