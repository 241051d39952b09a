"""Letting an optimizer's `load_state_dict` take tensors as they are."""

from itertools import chain
from typing import Any
from weakref import WeakSet

import torch

_hooked: WeakSet[torch.optim.Optimizer] = WeakSet()


def load_without_casts(optimizer: torch.optim.Optimizer) -> None:
    """Hooks `load_state_dict`, once, so that the loaded tensors bypass torch's own copy.

    torch would first copy all the state, whole, to each parameter's device and dtype.
    """
    if optimizer in _hooked:
        return
    _hooked.add(optimizer)
    pending: dict[Any, Any] = {}

    def hold_back(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        keys = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        parameters = chain.from_iterable(group["params"] for group in optimizer.param_groups)
        state = state_dict["state"]
        pending.clear()
        for key, parameter in zip(keys, parameters, strict=False):
            if key in state:
                pending[parameter] = dict(state[key])
        return {**state_dict, "state": {}}

    def hand_over(optimizer: torch.optim.Optimizer) -> None:
        optimizer.state.update(pending)
        pending.clear()

    optimizer.register_load_state_dict_pre_hook(hold_back)
    optimizer.register_load_state_dict_post_hook(hand_over, prepend=True)
