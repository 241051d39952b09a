"""The meetings of the ranks in a trainer's step, beyond those of the model's own calls.

Each forward and backward pass has a meeting anyway. This file adds one before the batch is read,
and saves those of clipping and of the update where it is safe.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from shardir.comm.world import World
from shardir.frontend.training.optimizers import optimizers_in
from shardir.interop.private.hooks import gradient_hooks, has_accumulation_hooks, has_step_hooks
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
    """A digest of the states of its random generators."""
    is_preempted: bool
    runs_own_code: bool
    """Whether the user's code, which may differ by rank, runs just before the update."""


class StepMeetings:
    """Keeps the ranks of one trainer in step. `DistributedTrainer` calls it around each step."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._needs_checks = True

    def begin(self, trainer: Any, is_preempted: Callable[[], bool]) -> bool:
        """Gives all ranks the generators of rank 0, and returns whether any rank is pre-empted.

        A collator may draw random numbers, and a callback on rank 0 alone may have drawn some too.
        It takes one meeting, and more only if the ranks differ.
        """
        world = self._world
        own = Opening(digest_of_generators(world), False, _runs_own_code(trainer))

        def vote() -> Opening:
            # A signal can come at any time, so only what the others were told may count.
            nonlocal own
            own = own._replace(is_preempted=is_preempted())
            return own

        if world.all_alike("reading a batch", vote, numbered=True):
            # A process that runs all ranks has no one to compare with, and so has not called `vote`.
            everyone = [vote() if world.runs_all_ranks else own]
        else:
            everyone = world.all_gather_object(own)
        if len({each.generators for each in everyone}) > 1:
            take_rank_0s_generators(world)
        self._needs_checks = any(each.runs_own_code for each in everyone)
        return any(each.is_preempted for each in everyone)

    def begin_evaluating(self) -> None:
        """Gives all ranks the generators of rank 0, before a batch is evaluated."""
        world = self._world
        digest = functools.partial(digest_of_generators, world)
        if not world.all_alike("an evaluation step", digest, numbered=True):
            take_rank_0s_generators(world)

    def updating(self) -> AbstractContextManager[object]:
        """Returns the block in which to clip or to update.

        The ranks have just met for the backward pass. If only the libraries' code has run since,
        they cannot have parted ways, and the block has no meetings.
        """
        return nullcontext() if self._needs_checks else self._world.unchecked()

    def as_update(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `function`, wrapped to run in the block of `updating`."""

        @functools.wraps(function)
        def update(*args: Any, **kwargs: Any) -> Any:
            with self.updating():
                return function(*args, **kwargs)

        return update


def _runs_own_code(trainer: Any) -> bool:
    """Returns whether any of the user's code runs between the backward pass and the update."""
    methods = [vars(kind).get(name) for kind in type(trainer).__mro__ for name in _BEFORE_UPDATE]
    methods += [vars(trainer).get(name) for name in _BEFORE_UPDATE]
    methods += [callback.on_pre_optimizer_step for callback in trainer.callback_handler.callbacks]
    for method in filter(None, methods):
        if not str(getattr(method, "__module__", "")).startswith(_LIBRARIES):
            return True
    optimizers = optimizers_in(trainer.optimizer)
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    parameters = (parameter for group in groups for parameter in group["params"])
    return any(map(has_step_hooks, optimizers)) or any(map(_has_hooks, parameters))


def _has_hooks(parameter: Any) -> bool:
    return any(gradient_hooks(parameter)) or has_accumulation_hooks(parameter)
