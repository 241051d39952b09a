"""From a model to a step, in one call."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.export import ExportedProgram

from shardir.api.step import Step
from shardir.comm.world import connect, world_size
from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.export import check_request
from shardir.frontend.exported import as_module
from shardir.frontend.options import takes_options
from shardir.frontend.training.optimizers import optimizers_in
from shardir.integrations import LIBRARIES
from shardir.options.definitions import Options
from shardir.session.automatic.takeover import give_back
from shardir.session.compiler import on_every_rank
from shardir.session.meshes.candidates import data_parallel, refuse_options_of_one_mesh
from shardir.session.meshes.choice import OpenMesh
from shardir.session.meshes.search import Scope
from shardir.session.steps.model_steps import ModelSteps
from shardir.session.traces.source import SourceModel
from shardir.session.wrappers import drop_batch_norm_syncs, refuse_wrappers_in
from shardir.support.errors import ShardirError


@takes_options
def parallelize(
    model: torch.nn.Module | ExportedProgram,
    batch: Any,
    mesh: Mesh | None = None,
    *,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    loss: Callable[[Any, Any], torch.Tensor] | None = None,
    plan: str | Mapping[str, str] = "auto",
    backend: str = "eager",
    device: torch.device | str | None = None,
    timeout: float | timedelta | None = None,
    **options: Any,
) -> Step:
    """Compiles a training step for `mesh`, or without an optimizer a forward pass.

    The step starts from rank 0's weights. The model's tensors and the optimizer's state then become
    live: views of the sharded state, which the loop can read and write as on one device. Changes to
    the model take effect too.

    Args:
        batch: an example of the global batch.
        mesh: by default the best for the job's processes and their devices, as `rank_meshes` finds
            it. One log line gives the choice.
        optimizer: any optimizer, or a list. Hyperparameters are read at each step, so schedulers
            work as usual.
        loss: a function of (model, batch) that returns a scalar; by default the model's output, or
            its `.loss`.
        backend: "eager", "inductor", "cudagraphs" or "inductor+cudagraphs".
        device: "cpu", "cuda" or "cuda:N"; by default CUDA if there is a GPU.
        timeout: the longest that a rank waits for another, in seconds.
    """
    model = as_module(model)
    if not isinstance(model, torch.nn.Module) or not isinstance(mesh, Mesh | None):
        kinds = f"{type(model).__name__} and {type(mesh).__name__}"
        raise ShardirError(
            f"expected parallelize(torch.nn.Module, batch, shardir.Mesh), but got {kinds}"
        )
    give_back(model)
    refuse_wrappers_in(model)
    drop_batch_norm_syncs(model)
    is_open = mesh is None
    mesh = mesh or data_parallel(world_size())
    world = connect(mesh, device, timeout)

    def checked_source() -> SourceModel:
        checked = Options(plan=plan, **options)
        if is_open:
            refuse_options_of_one_mesh(checked)
        check_request(model, batch, mesh, checked, optimizer, loss)
        return SourceModel(model, checked, optimizers_in(optimizer), loss, world.device, mesh)

    with world.in_step("parallelize"):
        source = on_every_rank(world, checked_source)
        open_mesh = OpenMesh.on(world, Scope(), source.options) if is_open else None
        return Step(ModelSteps(source, batch, world, backend, LIBRARIES, open_mesh))
