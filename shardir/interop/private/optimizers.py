"""The private state that torch's optimizers share with their schedulers."""

from contextlib import AbstractContextManager
from importlib import import_module

import torch


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tells schedulers that the optimizer has stepped, though its `step()` was never called.

    Otherwise they warn that `scheduler.step()` came before `optimizer.step()`.
    """
    optimizer._opt_called = True  # pyright: ignore[reportAttributeAccessIssue]


def without_recompile_limit() -> AbstractContextManager[None]:
    """Returns the block in which torchao's optimizers call the kernel that they compile."""
    return import_module("torch._dynamo.utils").disable_cache_limit()
