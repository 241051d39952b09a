"""Setting a model up for the user's own loop, and finding its session later."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from shardir.checkpoint.checkpointer import Checkpointer
from shardir.checkpoint.hooks import CheckpointHooks
from shardir.frontend.training.optimizers import optimizers_in
from shardir.options.definitions import Options
from shardir.session.model_session import ModelSession
from shardir.session.own_loop.copies import ForwardOfCopy
from shardir.session.own_loop.forward import DistributedForward
from shardir.session.own_loop.generation import Generate, generators_in
from shardir.session.own_loop.loop import Loop
from shardir.session.own_loop.part_forward import PartForward
from shardir.session.own_loop.parts import follow_calls_of
from shardir.session.pickling import keep_out_of_pickles
from shardir.session.wrappers import drop_batch_norm_syncs, stand_in_for_wrapper
from shardir.support.errors import ShardirError

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None

_loops: weakref.WeakValueDictionary[int, Loop] = weakref.WeakValueDictionary()
"""By the model's `id`, since other libraries may wrap its `forward` again. That keeps it alive."""


def take_over_model(
    session: ModelSession,
    options: Options,
    local: bool,
    distribute_copy: Callable[[torch.nn.Module], object],
) -> None:
    """Sends the calls of the session's model, its `generate` and its saving through the session.

    `distribute_copy` distributes a deep copy of the model in the same way.
    """
    model = session.model
    session.programs.start_with(options)
    loop = Loop(session, options, local, PartForward)
    _loops[id(model)] = loop
    drop_batch_norm_syncs(model)
    for module in model.modules():
        if module is model:
            module.forward = DistributedForward(module, loop, distribute_copy)
        elif hasattr(type(module), "save_pretrained"):
            # PEFT's wrappers and TRL's losses call the models inside, so those are compiled too.
            module.forward = DistributedForward(module, loop)
            loop.breaks.asks_for_itself(module)
        else:
            follow_calls_of(module, loop)
    mesh_of_rows = session.state.mesh if loop.is_local else None
    for module in generators_in(model):
        vars(module)["generate"] = Generate(module, session.world, mesh_of_rows=mesh_of_rows)
    stand_in_for_wrapper(model, local)
    session.libraries.make_saving_collective(model, partial(_saver_of, weakref.ref(model)))
    keep_out_of_pickles(model)


def session_of(model: object) -> ModelSession | None:
    """Returns the session of a model from `distribute`, or None for any other object."""
    loop = loop_of(model)
    return loop and loop.session


def loop_of(model: object) -> Loop | None:
    """Returns what the calls of a model from `distribute` share, or None for any other object."""
    return _loops.get(id(model))


def checkpointer_of(
    model: object, optimizer: Optimizers, trained_only: bool = False
) -> tuple[Checkpointer, CheckpointHooks]:
    """Returns a distributed model's checkpointer, with hooks for one save or load. Collective."""
    forward = getattr(model, "forward", None)
    if isinstance(forward, ForwardOfCopy):
        forward.distributed()
    session = session_of(model)
    if session is None:
        raise ShardirError(
            f"expected a model from shardir.distribute, but this {type(model).__name__} is none; "
            "after parallelize, use the step's own save and load"
        )
    return session.checkpointer, session.checkpoint_hooks(optimizers_in(optimizer), trained_only)


def forget_session(model: object) -> None:
    """Frees a model's programs, and lets it be distributed again. Its tensors keep their values."""
    if loop := _loops.pop(id(model), None):
        loop.session.sync()
        loop.session.close()


def _saver_of(model: weakref.ref[torch.nn.Module]) -> Any:
    def save_pretrained(
        path: object, dtype: torch.dtype, max_shard_size: int | str = "5GB"
    ) -> None:
        checkpointer, hooks = checkpointer_of(model(), None)
        checkpointer.save_pretrained(path, dtype, max_shard_size, hooks)

    return save_pretrained
