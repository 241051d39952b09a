"""From a model to a step, in one call."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch

from shardir.api.model import SourceModel, release, weights_of
from shardir.api.step import Step
from shardir.dialects.dist.mesh import Mesh
from shardir.errors import ShardirError
from shardir.frontend.export import export
from shardir.program import Program
from shardir.runtime.distributed.agreement import together
from shardir.runtime.distributed.world import connect


def parallelize(
    model: torch.nn.Module,
    batch: Any,
    mesh: Mesh,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Callable[[Any, Any], torch.Tensor] | None = None,
    plan: str | Mapping[str, str] = "auto",
    inputs: Mapping[Any, str] | None = None,
    sequence_parallel: bool = False,
    zero: int | None = None,
    precision: str | None = None,
    master_grad: bool = False,
    clip_grad_norm: float | None = None,
    microbatches: int | None = None,
    stages: Sequence[str] | None = None,
    schedule: str | None = None,
    recompute: str | Sequence[str] | None = None,
    rng: str = "shard",
    memory_limit: int | str | None = None,
    cluster: Any = None,
    backend: str = "eager",
    device: torch.device | str | None = None,
    timeout: float | timedelta | None = None,
) -> Step:
    """Compiles a training step for `mesh`, or without an optimizer a forward pass. `batch` is a global example.

    The step starts from rank 0's weights and then owns them: once it has compiled, the model's tensors move to the
    meta device and the optimizer's state is emptied. `export` describes the keywords up to `cluster`, and `Step`
    the rest.
    """
    if not isinstance(model, torch.nn.Module) or not isinstance(mesh, Mesh):
        kinds = f"{type(model).__name__} and {type(mesh).__name__}"
        raise ShardirError(f"expected parallelize(torch.nn.Module, batch, shardir.Mesh), but got {kinds}")
    options = {
        **{"optimizer": optimizer, "loss": loss, "plan": plan, "inputs": inputs, "rng": rng, "recompute": recompute},
        **{"sequence_parallel": sequence_parallel, "microbatches": microbatches, "stages": stages, "zero": zero},
        **{"precision": precision, "master_grad": master_grad, "clip_grad_norm": clip_grad_norm},
        **{"schedule": schedule, "memory_limit": memory_limit, "cluster": cluster},
    }
    world, source = connect(mesh, device, timeout), SourceModel(export, model, options)
    module, _ = together(world.all_gather_object, lambda: source.export(batch, mesh))
    weights = weights_of(model, module)
    step = Step._on(world, Program(module), weights, optimizer, backend, source)
    release(weights.values(), optimizer)
    return step
