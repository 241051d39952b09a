"""Refuses `gather_for_metrics` on the loss of a last batch that accelerate has padded.

accelerate pads with repeated rows, and drops them by cutting off the last ranks' values. Under
`local=True` a model's loss is that of the global batch, so every rank's value has them mixed in.
accelerate has no hook on its gathers, so the method is wrapped.
"""

import functools
from typing import Any
from weakref import WeakSet

import torch
from accelerate import Accelerator
from accelerate.state import GradientState
from accelerate.utils import gather_object

from shardir.support.errors import ShardirError

_padded_loaders: WeakSet[Any] = WeakSet()
"""The loaders on whose padded last batch a model has computed a global loss."""


def note_global_loss(rows: int) -> None:
    """Checks the active loader's gathers from now on, if its batch of `rows` rows is padded."""
    state = GradientState()
    if state.end_of_dataloader and 0 < state.remainder < rows:
        _wrap_gather_for_metrics()
        _padded_loaders.add(state.active_dataloader)


@functools.cache
def _wrap_gather_for_metrics() -> None:
    """Puts the check into every `Accelerator`. The cache makes that happen only once."""
    gather_for_metrics = Accelerator.gather_for_metrics

    @functools.wraps(gather_for_metrics)
    def checked(self: Accelerator, input_data: Any, *args: Any, **kwargs: Any) -> Any:
        state = self.gradient_state
        if state.end_of_dataloader and state.active_dataloader in _padded_loaders:
            _refuse_global_values(input_data)
        return gather_for_metrics(self, input_data, *args, **kwargs)

    Accelerator.gather_for_metrics = checked


def _refuse_global_values(data: Any) -> None:
    """Raises if `data` holds a value of the global loss.

    Such a value is one number that all ranks share. One that comes from their own rows is not.
    """
    first, *others = gather_object([_constants_in(data)])
    if any(all(number in theirs for theirs in others) for number in first):
        raise ShardirError(
            "gather_for_metrics is given the loss of a last batch that accelerate has padded with "
            "repeated rows. With local=True that loss is the global batch's, so they cannot be "
            "dropped from it; compute a loss for each row from the logits, with "
            'reduction="none", and gather those'
        )


def _constants_in(data: Any) -> list[float]:
    """Returns the value of each float in `data`, and of each tensor that repeats one float.

    Whole numbers are left out: they are counts or labels, which ranks may well share.
    """
    if isinstance(data, dict | list | tuple):
        items = data.values() if isinstance(data, dict) else data
        return [number for item in items for number in _constants_in(item)]
    if isinstance(data, torch.Tensor) and _repeats_one_float(data):
        data = data.min().item()
    return [data] if isinstance(data, float) and not data.is_integer() else []


def _repeats_one_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > 0 and bool(tensor.min() == tensor.max())
