"""From a model, a batch and an optimizer to a program."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.collector import no_collection
from shardir.dialects.convention import CallingConvention, Hyperparameter, set_convention
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.state import MeshOp
from shardir.dialects.dist.types import MeshAttr
from shardir.dialects.module import FORMAT_VERSION
from shardir.dialects.module_attributes import write_attributes
from shardir.dialects.settings import set_options
from shardir.errors import ShardirError
from shardir.frontend.inputs import input_types
from shardir.frontend.options import PRECISIONS, check_options, takes_options
from shardir.frontend.tracing.model_tensors import tensors_in
from shardir.frontend.tracing.trace import Job, Loss, trace
from shardir.frontend.training.optimizers import Group, groups_of
from shardir.frontend.training.startup import Startup
from shardir.frontend.training.step import step_function
from shardir.interop import trees
from shardir.options import Options
from shardir.passes.planning.given import apply_plan
from shardir.program import Program


@takes_options
def export(
    model: torch.nn.Module,
    batch: Any,
    mesh: Mesh,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    **options: Any,
) -> Program:
    """Traces one step of `model`, in its present mode, as a one-device program for the passes to shard.

    It needs no process group and no data, and changes nothing in the model. `optimizer` and `loss` are as in
    `parallelize`.
    """
    return export_with(model, batch, mesh, Options(**options), optimizer, loss)


@no_collection()
def export_with(
    model: torch.nn.Module,
    batch: Any,
    mesh: Mesh,
    options: Options,
    optimizer: torch.optim.Optimizer | None = None,
    loss: Loss | None = None,
    *,
    eval_mode: bool = False,
) -> Program:
    """`export`, for a caller that has its `Options` already. `eval_mode` traces the model as `eval()` leaves it."""
    _check_kinds(model, mesh, loss)
    mesh = mesh.with_axes(mesh.process_axes)  # it may be a compiled program's
    check_options(options, model, mesh, training=optimizer is not None)
    types = input_types(batch, mesh, options.inputs)
    groups = [] if optimizer is None else groups_of(optimizer, model)
    trained = None if optimizer is None else {name for group in groups for name in group.parameters}
    job = Job(model, tensors_in(model), batch, loss, trained, PRECISIONS.get(options.precision or ""), eval_mode)
    traced, startup, tree = trace(job), Startup(), trees.flatten(batch)[1]
    startup.add_model(job.states, job.precision)
    step = step_function(traced, types, startup, groups, options)
    for argument, path in zip(step.args, trees.paths(tree), strict=False):
        argument.name_hint = name if re.fullmatch("[A-Za-z_]+", name := "_".join(map(str, path))) else None
    module = ModuleOp([MeshOp.build([], [], mesh=MeshAttr(mesh)), *startup.states.values(), startup.function(), step])

    convention = CallingConvention(
        training=optimizer is not None,
        inputs=tree,
        outputs=traced.output_tree,
        metrics=traced.metrics_tree,
        hyperparameters=_hyperparameters(groups),
        groups=tuple(tuple(group.parameters) for group in groups),
        grad_norm=bool(groups) and (options.clip_grad_norm is not None or options.may_skip),
    )
    write_attributes(module, {"version": FORMAT_VERSION})
    set_options(module, options)
    set_convention(module, convention)
    if isinstance(options.plan, Mapping):
        apply_plan(module, options.plan, (name for name, _ in model.named_modules(remove_duplicate=False)))
    return Program(module)


def _check_kinds(model: object, mesh: object, loss: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ShardirError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(mesh, Mesh):
        raise ShardirError(f"the mesh must be a shardir.Mesh, such as Mesh(dp=2), not {mesh!r}")
    if loss is not None and not callable(loss):
        raise ShardirError(f"loss must be a function of (model, batch), not {loss!r}")


def _hyperparameters(groups: Sequence[Group]) -> tuple[Hyperparameter, ...]:
    return tuple(
        Hyperparameter(index, name, value)
        for index, group in enumerate(groups)
        for name, value in group.hyperparameters.items()
    )
