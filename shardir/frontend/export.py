"""From a model, a batch and an optimizer to a program."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.collector import no_collection
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.state import MeshOp
from shardir.dialects.dist.types import MeshAttr
from shardir.dialects.module import FORMAT_VERSION, set_setting
from shardir.errors import ShardirError
from shardir.frontend.inputs import input_types
from shardir.frontend.options import PRECISIONS, clip_limit, settings_from
from shardir.frontend.tracing.model_tensors import tensors_in
from shardir.frontend.tracing.trace import Job, Loss, trace
from shardir.frontend.training.optimizers import Group, groups_of
from shardir.frontend.training.startup import Startup
from shardir.frontend.training.step import step_function
from shardir.interop import trees
from shardir.passes.planning.given import apply_plan
from shardir.program import Program


@no_collection()
def export(
    model: torch.nn.Module,
    batch: Any,
    mesh: Mesh,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    plan: str | Mapping[str, str] | None = None,
    inputs: Mapping[Any, str] | None = None,
    sequence_parallel: bool = False,
    zero: int | None = None,
    precision: str | None = None,
    master_grad: bool = False,
    clip_grad_norm: float | None = None,
    microbatches: int | None = None,
    stages: Sequence[str] | None = None,
    schedule: str | None = None,
    recompute: Sequence[str] | None = None,
    rng: str | None = None,
    memory_limit: float | str | None = None,
    cluster: Any = None,
) -> Program:
    """Traces one step of `model`, in its present mode, as a one-device program for the passes to shard.

    It needs no process group and no data, and changes nothing in the model. The keywords are `parallelize`'s.
    """
    _check_kinds(model, mesh, loss)
    settings = settings_from(
        model,
        mesh,
        **{"plan": plan, "sequence_parallel": sequence_parallel, "zero": zero, "precision": precision},
        **{"master_grad": master_grad, "microbatches": microbatches, "stages": stages, "schedule": schedule},
        **{"recompute": recompute, "rng": rng, "memory_limit": memory_limit, "cluster": cluster},
    )
    limit, types = clip_limit(clip_grad_norm, training=optimizer is not None), input_types(batch, mesh, inputs)
    groups = [] if optimizer is None else groups_of(optimizer, model)
    trained = None if optimizer is None else {name for group in groups for name in group.parameters}
    job = Job(model, tensors_in(model), batch, loss, trained, PRECISIONS.get(precision or ""))
    traced, startup, tree = trace(job), Startup(), trees.flatten(batch)[1]
    startup.add_model(job.states, job.precision)
    step = step_function(traced, types, startup, groups, limit, exact=rng == "exact")
    for argument, path in zip(step.args, trees.paths(tree), strict=False):
        argument.name_hint = name if re.fullmatch("[A-Za-z_]+", name := "_".join(map(str, path))) else None
    module = ModuleOp([MeshOp.build([], [], mesh=MeshAttr(mesh)), *startup.states.values(), startup.function(), step])

    settings |= {"training": optimizer is not None, "inputs": tree, "outputs": traced.output_tree}
    settings |= _optimizer_settings(groups, has_norm=limit is not None or traced.loss_scale is not None)
    for name, value in {"version": FORMAT_VERSION, **settings}.items():
        set_setting(module, name, value)
    if isinstance(plan, Mapping):
        apply_plan(module, plan, (name for name, _ in model.named_modules(remove_duplicate=False)))
    return Program(module)


def _check_kinds(model: object, mesh: object, loss: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ShardirError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(mesh, Mesh):
        raise ShardirError(f"the mesh must be a shardir.Mesh, such as Mesh(dp=2), not {mesh!r}")
    if loss is not None and not callable(loss):
        raise ShardirError(f"loss must be a function of (model, batch), not {loss!r}")


def _optimizer_settings(groups: Sequence[Group], *, has_norm: bool) -> dict[str, object]:
    hyperparameters = [
        {"group": index, "name": name, "default": value}
        for index, group in enumerate(groups)
        for name, value in group.hyperparameters.items()
    ]
    settings = {"hyperparameters": hyperparameters, "groups": [g.parameters for g in groups], "grad_norm": has_norm}
    return {name: value for name, value in settings.items() if value}
