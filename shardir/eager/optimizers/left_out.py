"""Refusing a loop that waits for gradients from `step(batch)`, which leaves none."""

import sys
from collections.abc import Sequence
from types import FrameType
from weakref import WeakSet, ref

import torch

from shardir.eager.live.tensor import LiveTensor, gradient_of, version_of
from shardir.eager.state.live_state import LiveState
from shardir.frontend.tracing.sources import error_here, position
from shardir.frontend.training.optimizers import parameters_of

_CLIPPING = torch.nn.utils.clip_grad_norm_.__module__
_HOW_TO_CLIP = "to clip them, pass clip_grad_norm= to parallelize, and read step.grad_norm"
_OWN_LOOP = "use shardir.distribute with your own loop"

_steps: "WeakSet[StepInputs]" = WeakSet()
"""The steps that have run, and so have used up their gradients."""
_given: WeakSet[torch.optim.Optimizer] = WeakSet()
"""The optimizers that some step updates with."""


class StepInputs:
    """The tensors that one training step reads, to which eager PyTorch would give gradients."""

    def __init__(self, live: LiveState, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.last_look: tuple[str, int] | None = None
        """The line at which the loop has looked for a gradient since the last run."""
        self._live = live
        self._captured: Sequence[torch.Tensor] = ()
        self._optimizers = optimizers
        self._with_old_gradients = parameters_of(optimizers)
        self._passed_over: list[tuple[torch.Tensor, ref[torch.Tensor], int]] = []
        """Each parameter whose gradient the last run has not used, with that and its version."""
        self._runs_since_idle_step = 0
        self._has_seen_idle_step = False
        _given.update(optimizers)
        LiveTensor.on_missing_gradient = _note_missing_gradient

    def note_run(self, captured: Sequence[torch.Tensor]) -> None:
        """Notes that the step has run.

        `captured` are the tensors outside the model that it read.
        """
        # An `optimizer.step()` that is left in the loop would apply gradients from before.
        while self._with_old_gradients:
            self._with_old_gradients.pop().grad = None
        self._passed_over = [
            (parameter, ref(gradient), version_of(gradient)())
            for parameter in parameters_of(self._optimizers)
            if (gradient := gradient_of(parameter)) is not None
        ]
        self._runs_since_idle_step += 1
        self._captured = captured
        self.last_look = None
        _steps.add(self)

    def forget(self) -> None:
        """Suspends the checks until the next `note_run`.

        During the step's own update, a wrapper may call an inner optimizer that has got no
        gradient.
        """
        _steps.discard(self)

    def include(self, tensor: torch.Tensor) -> bool:
        """Returns whether the step reads `tensor`."""
        return id(tensor) in self._live.names or any(tensor is other for other in self._captured)

    def updates_with(self, optimizer: torch.optim.Optimizer) -> bool:
        return optimizer in self._optimizers

    def have_gradients(self) -> bool:
        """Returns whether a backward pass of the loop's own has made gradients."""
        tensors = self._live.tensors.values()
        return any(tensor.grad is not None for tensor in tensors if tensor.requires_grad)

    def refuse_second_update(self) -> None:
        """Raises if `optimizer.step()` would apply gradients that were meant for the step."""
        for parameter, then, version in self._passed_over:
            now = gradient_of(parameter)
            if now is not None and now is then() and version_of(now)() == version:
                raise error_here(
                    "step(batch) has already updated with optimizer=, without the gradients of "
                    "the loop's own backward(), and this would be a second update; add that term "
                    f"to loss= and remove optimizer.step(), or {_OWN_LOOP}"
                )

    def refuse_accumulation(self) -> None:
        """Raises if an idle `optimizer.step()` comes only after several steps, not after each.

        The first one is let pass, since the steps before it may have been a warm-up.
        """
        accumulates = self._has_seen_idle_step and self._runs_since_idle_step > 1
        self._has_seen_idle_step = True
        self._runs_since_idle_step = 0
        if accumulates:
            raise error_here(
                "each step(batch) has already updated with optimizer=, so no gradients have "
                "accumulated; remove optimizer.step(), and pass larger batches with microbatches=, "
                f"or {_OWN_LOOP}"
            )


def refuse_if_left_out(optimizer: torch.optim.Optimizer) -> None:
    """Raises if the optimizer's `step()` would do nothing, since `step(batch)` left no gradients.

    That is harmless for the step's own optimizer, unless the loop has meant to change the gradients
    first, to add to them, or to accumulate them.
    """
    if not _steps:
        return
    parameters = [parameter for parameter in parameters_of([optimizer]) if parameter.requires_grad]
    steps = [step for step in _steps if any(map(step.include, parameters))]
    own_steps = [step for step in steps if step.updates_with(optimizer)]
    if not steps or any(parameter.grad is not None for parameter in parameters):
        for step in own_steps:
            step.refuse_second_update()
        return
    if optimizer not in _given:
        raise error_here(
            f"this {type(optimizer).__name__} holds parameters that step(batch) uses, but a step "
            "leaves no gradients for it; register them in the model and pass optimizer=[...] "
            f"with every optimizer to parallelize, or {_OWN_LOOP}"
        )
    for file, line in filter(None, (step.last_look for step in steps)):
        raise error_here(
            "step(batch) has already updated with optimizer=, and has left no gradients for "
            f"{file}:{line} to work on; remove that line and optimizer.step(), and "
            f"{_HOW_TO_CLIP}. For anything else, {_OWN_LOOP}"
        )
    for step in own_steps:
        step.refuse_accumulation()


def _note_missing_gradient(tensor: torch.Tensor) -> None:
    """Notes who has read a `.grad` that is None, and raises if it is torch's clipping.

    Those functions have no hook and skip such a parameter, so only the caller's frame shows them.
    """
    if not _steps:
        return
    reader: FrameType = sys._getframe(2)  # the caller of `LiveTensor.grad`
    module = reader.f_globals.get("__name__", "")
    if module != _CLIPPING and module.startswith(("torch.", "shardir.")):
        return
    for step in [step for step in _steps if tensor.requires_grad and step.include(tensor)]:
        if module != _CLIPPING:
            step.last_look = position(reader)
        elif not step.have_gradients():
            raise error_here(
                "step(batch) has already applied its gradients, and leaves none; remove this "
                f"call and optimizer.step() from the loop, and {_HOW_TO_CLIP}"
            )
