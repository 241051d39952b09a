"""Finding the hooks that a user has put on gradients and on optimizers."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch


def gradient_hooks(tensor: torch.Tensor) -> Iterable[Callable[..., Any]]:
    return (tensor._backward_hooks or {}).values()


def has_step_hooks(optimizer: Any) -> bool:
    """Returns whether code of the user's runs around `optimizer.step()`."""
    module: Any = sys.modules["torch.optim.optimizer"]
    shared = (
        *module._global_optimizer_pre_hooks.values(),
        *module._global_optimizer_post_hooks.values(),
    )
    packages = (getattr(hook, "__module__", "") for hook in shared)
    if any(not package.startswith(("shardir.", "torch.")) for package in packages):
        return True
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_accumulation_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)
