"""Counting what the loop holds beside a call against `memory_limit`: the optimizers' state, and gradients."""

import math
import weakref
from collections.abc import Iterable

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardir.dialects.convention import ADAM_MOMENTS, Held
from shardir.eager.optimizers.weak_hooks import hook_while_alive
from shardir.options.definitions import Options
from shardir.session.model_session import ModelSession

_SLACK = 0.05
"""Step counts and factored statistics do not make up another moment."""


class HeldMemory:
    """The first plan leaves room for Adam's moments. When the loop turns out to hold more, the plan is made again."""

    def __init__(self, session: ModelSession, options: Options) -> None:
        self._session = session
        self._options = options
        self._optimizers = weakref.WeakKeyDictionary[torch.optim.Optimizer, None]()
        self._has_stepped = False
        if options.memory_limit:
            hook_while_alive(register_optimizer_step_post_hook, self._note_step)

    def update(self) -> None:
        """Call it before each call that has a backward pass."""
        if not self._options.memory_limit:
            return
        before = self._session.programs.held
        parameters = [
            tensor for tensor in self._session.live.tensors.values() if tensor.requires_grad
        ]
        moments = (
            max(before.moments, self._moments(parameters)) if self._has_stepped else before.moments
        )
        gradients = before.gradients or any(parameter.grad is not None for parameter in parameters)
        self._has_stepped = False
        if (now := Held(moments, gradients)) != before:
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
    items: Iterable[object] = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    )
    return sum(map(_bytes_in, items))
