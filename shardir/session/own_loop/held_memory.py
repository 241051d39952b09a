"""Counting the optimizers' state and the gradients that a loop holds against `memory_limit`."""

import math
import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardir.dialects.convention import ADAM_MOMENTS, Held
from shardir.eager.optimizers.weak_hooks import hook_while_alive
from shardir.options.definitions import Options
from shardir.session.model_session import ModelSession

_SLACK = 0.05
"""Step counts and factored statistics do not make up another moment."""


class HeldMemory:
    """Has the plan made again when the loop turns out to hold more than it left room for.

    The first plan assumes Adam's moments, and no gradients that outlast a step.
    """

    def __init__(self, session: ModelSession, options: Options) -> None:
        self._session = session
        self._options = options
        self._optimizers = weakref.WeakKeyDictionary[torch.optim.Optimizer, None]()
        self._has_stepped = False
        if options.memory_limit:
            hook_while_alive(register_optimizer_step_post_hook, self._note_step)

    def update(self) -> None:
        """Drops the programs if the loop holds more now. Call it before each training call."""
        if not self._options.memory_limit:
            return
        before = self._session.programs.held
        parameters = [
            tensor for tensor in self._session.live.tensors.values() if tensor.requires_grad
        ]
        moments = before.moments
        if self._has_stepped:
            moments = max(moments, self._moments(parameters))
        gradients = before.gradients or any(parameter.grad is not None for parameter in parameters)
        self._has_stepped = False
        now = Held(moments, gradients)
        if now != before:
            self._session.programs.plan_again(now, self._options)

    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._optimizers[optimizer] = None
        self._has_stepped = True

    def _moments(self, parameters: list[torch.Tensor]) -> int:
        """Returns the size of the optimizers' state, in fp32 copies of the trained parameters."""
        own = [
            tensor
            for tensor in self._session.live.tensors.values()
            if isinstance(tensor, torch.nn.Parameter)
        ]
        states = [
            optimizer.state.get(parameter, {})
            for optimizer in self._optimizers
            for parameter in own
        ]
        one_copy = sum(
            parameter.numel() * max(parameter.element_size(), 4) for parameter in parameters
        )
        return math.ceil(_bytes_in(states) / one_copy - _SLACK) if one_copy else ADAM_MOMENTS


def _bytes_in(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, dict):
        return sum(map(_bytes_in, value.values()))
    return sum(map(_bytes_in, value)) if isinstance(value, list) else 0
