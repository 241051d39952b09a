"""Where the ranks meet in a trainer's step: before the batch is read, and at each forward and backward pass."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from shardir.comm.world import World
from shardir.frontend.training.optimizers import optimizers_in
from shardir.interop.private.tracing import gradient_hooks, has_accumulation_hooks, has_step_hooks
from shardir.session.fallback.generators import digest_of_generators, take_rank_0s_generators

_LIBRARIES = ("transformers.", "trl.", "shardir.")
_BEFORE_UPDATE = (
    "training_step",
    "_clip_grad_norm",
    "_get_grad_norm",
    "_track_num_input_tokens",
    "floating_point_ops",
)
"""The trainer's methods that run between the end of a backward pass and the update."""


class Opening(NamedTuple):
    """What a rank brings to the start of a step."""

    generators: bytes
    is_preempted: bool
    runs_own_code: bool
    """Whether the user's code runs between the backward pass and the update, where it may differ by rank."""


class Steps:
    def __init__(self, world: World) -> None:
        self._world = world
        self._needs_checks = True

    def begin(self, trainer: Any, is_preempted: Callable[[], bool]) -> bool:
        """Gives all ranks the generators of rank 0, and returns whether any is pre-empted. It is mostly one meeting.

        A collator may draw random numbers, and a callback on rank 0 alone may have drawn some too.
        """
        world = self._world
        own = Opening(digest_of_generators(world), False, _runs_own_code(trainer))

        def vote() -> Opening:
            """A signal can come at any time, so only what was posted counts."""
            nonlocal own
            own = own._replace(is_preempted=is_preempted())
            return own

        if world.all_alike("reading a batch", vote):
            everyone = [vote() if world.simulated else own]
        else:
            everyone = world.all_gather_object(own)
        if len({each.generators for each in everyone}) > 1:
            take_rank_0s_generators(world)
        self._needs_checks = any(each.runs_own_code for each in everyone)
        return any(each.is_preempted for each in everyone)

    def begin_evaluating(self) -> None:
        if not self._world.all_alike(
            "an evaluation step", lambda: digest_of_generators(self._world)
        ):
            take_rank_0s_generators(self._world)

    def updating(self) -> AbstractContextManager[object]:
        """A block for clipping or for the update. After the backward pass's meeting, the libraries' code needs none."""
        return nullcontext() if self._needs_checks else self._world.unchecked()

    def as_update(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def update(*args: Any, **kwargs: Any) -> Any:
            with self.updating():
                return function(*args, **kwargs)

        return update


def _runs_own_code(trainer: Any) -> bool:
    methods = [vars(kind).get(name) for kind in type(trainer).__mro__ for name in _BEFORE_UPDATE]
    methods += [vars(trainer).get(name) for name in _BEFORE_UPDATE]
    methods += [callback.on_pre_optimizer_step for callback in trainer.callback_handler.callbacks]
    if any(
        method and not getattr(method, "__module__", "").startswith(_LIBRARIES)
        for method in methods
    ):
        return True
    optimizers = optimizers_in(trainer.optimizer)
    parameters = (
        parameter
        for each in optimizers
        for group in each.param_groups
        for parameter in group["params"]
    )
    return any(map(has_step_hooks, optimizers)) or any(map(_has_hooks, parameters))


def _has_hooks(parameter: Any) -> bool:
    return any(gradient_hooks(parameter)) or has_accumulation_hooks(parameter)
