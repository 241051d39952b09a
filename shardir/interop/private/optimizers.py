"""The private state that torch's optimizers share with their schedulers."""

import torch


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tells schedulers that the optimizer has stepped, though its `step()` was never called.

    Otherwise they warn that `scheduler.step()` came before `optimizer.step()`.
    """
    optimizer._opt_called = True  # pyright: ignore[reportAttributeAccessIssue]
