"""Sharding a model for the user's own training loop, and saving and loading such a model."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch

from shardir.backend.compile import require_backend
from shardir.checkpoint.checkpointer import Checkpointer
from shardir.checkpoint.hooks import CheckpointHooks
from shardir.comm.agreement import together
from shardir.comm.world import connect
from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.options import check_options, takes_options
from shardir.frontend.training.optimizers import optimizers_in
from shardir.integrations import weight_format
from shardir.integrations.saving import make_saving_collective
from shardir.options.definitions import Options
from shardir.runtime.hyperparameters import Hyperparameters
from shardir.session.own_loop.context import CallContext
from shardir.session.own_loop.copies import ForwardOfCopy
from shardir.session.own_loop.forward import DistributedForward
from shardir.session.own_loop.generation import Generate, generators_in
from shardir.session.own_loop.parts import follow_calls_of
from shardir.session.own_loop.pickling import keep_out_of_pickles
from shardir.session.own_loop.wrappers import (
    drop_batch_norm_syncs,
    refuse_wrappers_in,
    stand_in_for_wrapper,
)
from shardir.session.placement import place
from shardir.session.session import ShardedModel
from shardir.support.errors import ShardirError

Model = TypeVar("Model", bound=torch.nn.Module)
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None

_OF_THE_LOOP = {
    "clip_grad_norm": "call torch.nn.utils.clip_grad_norm_",
    "skip_nonfinite": "use torch.amp.GradScaler",
}
"""The options of `parallelize` that are the loop's own business here, each with what to do instead."""


@dataclass(eq=False)
class Distributed:
    """What stands behind a distributed model. The model's `forward` keeps it alive."""

    sharded: ShardedModel
    checkpointer: Checkpointer


_distributed: weakref.WeakValueDictionary[int, Distributed] = weakref.WeakValueDictionary()
"""By the model's `id`, since other libraries may wrap its `forward` again."""


@takes_options
def distribute(
    model: Model,
    mesh: Mesh,
    *,
    plan: str | Mapping[str, str] = "auto",
    local: bool = False,
    backend: str = "eager",
    device: torch.device | str | None = None,
    timeout: float | timedelta | None = None,
    **options: Any,
) -> Model:
    """Shards `model` in place, starting from rank 0's weights, and returns it. The loop stays as on one device.

    Calls of the model and their backward passes run as compiled programs. The layouts are planned at the first call.
    Any optimizer works, whether it was made before or after.

    Args:
        local: each rank passes only the rows of its `dp` coordinate, and gets those rows of the outputs. A loss that
            the model computes is that of the global batch.
        backend: "eager", "inductor", "cudagraphs" or "inductor+cudagraphs".
        device: "cpu", "cuda" or "cuda:N"; by default CUDA if there is a GPU.
        timeout: the longest that a rank waits for another, in seconds.
    """
    if not isinstance(model, torch.nn.Module) or not isinstance(mesh, Mesh):
        kinds = f"{type(model).__name__} and {type(mesh).__name__}"
        raise ShardirError(f"expected distribute(torch.nn.Module, shardir.Mesh), but got {kinds}")
    refuse_wrappers_in(model)
    if id(model) in _distributed:
        raise ShardirError(
            "the model is distributed already; to move it to another mesh, save it and load it there"
        )
    mesh, world = mesh.with_axes(mesh.process_axes), connect(mesh, device, timeout)
    with world.in_step("distribute"):
        checked, _ = together(
            world.all_gather_object, lambda: _checked(model, mesh, backend, local, plan, options)
        )
        state, envs = place(model, mesh, checked, world)
    sharded = ShardedModel(model, state, world, envs, backend)
    sharded.programs.zero = checked.zero
    if checked.memory_limit:
        sharded.programs.await_budget()
    streams, exact = [env.rng for env in envs.values()], checked.rng == "exact"
    checkpointer = Checkpointer(
        state, world, Hyperparameters(None, None), streams, exact, weight_format(model)
    )
    for_copy = partial(
        distribute, mesh=mesh, plan=plan, local=local, backend=backend, device=device, **options
    )
    _distributed[id(model)] = sharded.owner = Distributed(sharded, checkpointer)
    _take_over_calls(CallContext(model, sharded, checked, backend, local), for_copy)
    stand_in_for_wrapper(model, local)
    make_saving_collective(model, partial(_save_pretrained, weakref.ref(model)))
    keep_out_of_pickles(model)
    return model


def save(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    extras: Any = None,
    background: bool = False,
) -> Future[None]:
    """`Step.save` for a model from `distribute`, with an optimizer or a list of them."""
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
    """`Step.load` for a model from `distribute`. It returns the checkpoint's extras."""
    checkpointer, hooks = checkpointer_of(model, optimizer)
    return checkpointer.load(path, weights_only, strict, hooks)


def distributed(model: object) -> Distributed | None:
    return _distributed.get(id(model))


def _take_over_calls(context: CallContext, for_copy: Callable[[torch.nn.Module], object]) -> None:
    model = context.model
    drop_batch_norm_syncs(model)
    for module in model.modules():
        if module is model:
            module.forward = DistributedForward(module, context, for_copy)
        elif hasattr(
            type(module), "save_pretrained"
        ):  # PEFT's wrappers and TRL's losses call the models inside
            module.forward = DistributedForward(module, context)
        else:
            follow_calls_of(module, context)
    for module in generators_in(model):
        vars(module)["generate"] = Generate(
            module, context.world, mesh_of_rows=context.mesh if context.is_local else None
        )


def _checked(
    model: torch.nn.Module,
    mesh: Mesh,
    backend: str,
    local: bool,
    plan: Any,
    keywords: Mapping[str, Any],
) -> Options:
    options = Options(plan=plan, **keywords)
    for name in _OF_THE_LOOP.keys() & options.given():
        raise ShardirError(
            f"distribute has no {name}, since the loop is yours; {_OF_THE_LOOP[name]}"
        )
    if local and options.inputs:
        raise ShardirError(
            "distribute cannot take both local=True and inputs=; pass the global batch"
        )
    require_backend(backend)
    check_options(options, model, mesh, training=True)
    return options


def checkpointer_of(
    model: object, optimizer: Optimizers, trained_only: bool = False
) -> tuple[Checkpointer, CheckpointHooks]:
    if isinstance(forward := getattr(model, "forward", None), ForwardOfCopy):
        forward.distributed()
    if (found := distributed(model)) is None:
        raise ShardirError(
            f"expected a model from shardir.distribute, but this {type(model).__name__} is none; "
            "after parallelize, use the step's own save and load"
        )
    optimizers = optimizers_in(optimizer)
    hooks = found.sharded.hooks(optimizers, trained_only)
    found.checkpointer.hyperparameters.follow(optimizers)
    return found.checkpointer, hooks


def _save_pretrained(model: weakref.ref[torch.nn.Module]) -> Any:
    def stream(path: object, dtype: torch.dtype, max_shard_size: int | str = "5GB") -> None:
        checkpointer, hooks = checkpointer_of(model(), None)
        checkpointer.save_pretrained(path, dtype, max_shard_size, hooks)

    return stream
