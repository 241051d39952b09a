"""Sharding a model for the user's own training loop, and saving and loading such a model."""

import os
from collections.abc import Mapping
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch.export import ExportedProgram

from shardir.backend.compile import require_backend
from shardir.comm.world import connect, world_size
from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.exported import as_module
from shardir.frontend.options import check_options, takes_options
from shardir.integrations import LIBRARIES
from shardir.options.definitions import Options
from shardir.report.calls import CallsReport
from shardir.session.automatic.takeover import give_back, take_over_early
from shardir.session.compiler import on_every_rank
from shardir.session.meshes.candidates import data_parallel, refuse_options_of_one_mesh
from shardir.session.meshes.choice import OpenMesh
from shardir.session.meshes.search import Scope
from shardir.session.model_session import ModelSession
from shardir.session.own_loop.distribution import (
    Optimizers,
    checkpointer_of,
    loop_of,
    session_of,
    take_over_model,
)
from shardir.session.own_loop.placement import place
from shardir.session.wrappers import refuse_wrappers_in
from shardir.support.errors import ShardirError

Model = TypeVar("Model", bound=torch.nn.Module)

OF_THE_LOOP = {
    "clip_grad_norm": "call torch.nn.utils.clip_grad_norm_",
    "skip_nonfinite": "use torch.amp.GradScaler",
}
"""The options of `parallelize` that are the loop's own business here, and what to do instead."""


@takes_options
def distribute(
    model: Model | ExportedProgram,
    mesh: Mesh | None = None,
    *,
    plan: str | Mapping[str, str] = "auto",
    local: bool = False,
    backend: str = "eager",
    device: torch.device | str | None = None,
    timeout: float | timedelta | None = None,
    **options: Any,
) -> Model:
    """Shards `model` in place, starting from rank 0's weights, and returns it.

    The loop stays as on one device. Calls of the model and their backward passes run as compiled
    programs, and the layouts are planned at the first call. Any optimizer works, whether it was
    made before or after. For an `ExportedProgram`, it returns a module over that program's tensors.

    Args:
        mesh: by default the best without stages for the job's processes and their devices. The
            first call with gradients chooses it, and one log line gives the choice.
        local: each rank passes only the rows of its `dp` coordinate, and gets those rows of the
            outputs. A loss that the model computes is that of the global batch.
        backend: "eager", "inductor", "cudagraphs" or "inductor+cudagraphs".
        device: "cpu", "cuda" or "cuda:N"; by default CUDA if there is a GPU.
        timeout: the longest that a rank waits for another, in seconds.
    """
    model = cast("Model", as_module(model))
    give_back(model)
    _check_model(model, mesh)
    scope = _scope_of(mesh, local)
    first_mesh = mesh.with_axes(mesh.process_axes) if isinstance(mesh, Mesh) else None
    first_mesh = first_mesh or data_parallel(world_size())
    world = connect(first_mesh, device, timeout)

    def checked_options() -> Options:
        checked = Options(plan=plan, **options)
        if scope:
            refuse_options_of_one_mesh(checked)
        _check_options(checked, model, first_mesh, backend, local)
        return checked

    with world.in_step("distribute"):
        checked = on_every_rank(world, checked_options)
        open_mesh = scope and OpenMesh.on(world, scope, checked)
        checked = open_mesh.with_hardware(checked) if open_mesh else checked
        started = place(model, first_mesh, checked, world, is_mesh_open=bool(open_mesh))
    session = ModelSession(started, model, backend, LIBRARIES)
    session.programs.open_mesh = open_mesh
    distribute_copy = partial(
        distribute, mesh=mesh, plan=plan, local=local, backend=backend, device=device, **options
    )
    take_over_model(session, checked, local, distribute_copy)
    return model


def report_of(model: torch.nn.Module) -> CallsReport:
    """Returns which modules of a model from `distribute` have run compiled, and with what programs.

    It shows the last program of each, with the report that `Step.report` would give for it.
    """
    if (loop := loop_of(model)) is None:
        raise ShardirError(
            f"expected a model from shardir.distribute, but this {type(model).__name__} is none; "
            "after parallelize, use step.report()"
        )
    return loop.breaks.outline.report()


def save(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    extras: Any = None,
    background: bool = False,
) -> Future[None]:
    """Does `Step.save` for a model from `distribute`, with an optimizer or a list of them."""
    take_over_early(model)
    checkpointer, hooks = checkpointer_of(model, optimizer)
    return checkpointer.save(path, extras, background, hooks)


def load(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    weights_only: bool = False,
    strict: bool = True,
) -> Any:
    """Does `Step.load` for a model from `distribute`, and returns the checkpoint's extras."""
    take_over_early(model)
    checkpointer, hooks = checkpointer_of(model, optimizer)
    return checkpointer.load(path, weights_only, strict, hooks)


def check_loop_options(options: Options, backend: str) -> None:
    """Raises for what `distribute` refuses, whatever the model."""
    for name, advice in OF_THE_LOOP.items():
        if name in options.given():
            raise ShardirError(f"distribute has no {name}, since the loop is yours; {advice}")
    require_backend(backend)


def _scope_of(mesh: Mesh | Scope | None, local: bool) -> Scope | None:
    """Returns the meshes to choose from, if there is a choice. A trainer passes its own.

    None has stages, under which a call cannot wait for the loop's own loss. With `local`, the loop
    has dealt out its rows by rank already.
    """
    if mesh is None:
        return Scope(max_pp=1, only_own_mesh=local)
    return mesh if isinstance(mesh, Scope) else None


def _check_model(model: object, mesh: object) -> None:
    if not isinstance(model, torch.nn.Module) or not isinstance(mesh, Mesh | Scope | None):
        kinds = f"{type(model).__name__} and {type(mesh).__name__}"
        raise ShardirError(f"expected distribute(torch.nn.Module, shardir.Mesh), but got {kinds}")
    refuse_wrappers_in(model)
    if session_of(model):
        raise ShardirError(
            "the model is distributed already; to move it to another mesh, save it and load it "
            "there"
        )


def _check_options(
    options: Options, model: torch.nn.Module, mesh: Mesh, backend: str, local: bool
) -> None:
    check_loop_options(options, backend)
    if local and options.inputs:
        raise ShardirError(
            "distribute cannot take both local=True and inputs=; pass the global batch"
        )
    check_options(options, model, mesh, training=True)
