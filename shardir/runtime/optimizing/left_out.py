"""Refusing an optimizer that waits for gradients from `step(batch)`, which leaves none."""

from collections.abc import Sequence
from weakref import WeakSet

import torch

from shardir.errors import ShardirError
from shardir.frontend.training.optimizers import parameters_of
from shardir.runtime.state.live_state import LiveState

_steps: "WeakSet[StepInputs]" = WeakSet()
_given: WeakSet[torch.optim.Optimizer] = WeakSet()
"""Those that some step updates with. The loop may still call them, to no effect."""


class StepInputs:
    """The tensors that one training step reads, to which eager PyTorch's backward pass would give gradients."""

    def __init__(self, live: LiveState, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._live = live
        self._captured: Sequence[torch.Tensor] = ()
        _given.update(optimizers)

    def note_run(self, captured: Sequence[torch.Tensor]) -> None:
        self._captured = captured
        _steps.add(self)

    def forget(self) -> None:
        """Before the step's own update, in which a wrapper may call an inner optimizer that has got no gradient."""
        _steps.discard(self)

    def include(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._live.names or any(tensor is other for other in self._captured)


def refuse_if_left_out(optimizer: torch.optim.Optimizer) -> None:
    """Before its `step()`, which would silently do nothing."""
    if not _steps or optimizer in _given:
        return
    parameters = [parameter for parameter in parameters_of([optimizer]) if parameter.requires_grad]
    if any(parameter.grad is not None for parameter in parameters):
        return
    if any(step.include(parameter) for step in _steps for parameter in parameters):
        raise ShardirError(
            f"this {type(optimizer).__name__} holds parameters that step(batch) uses, but a step leaves no gradients "
            "for it; register them in the model and pass optimizer=[...] with every optimizer to parallelize, or "
            "use shardir.distribute with your own loop"
        )
