"""Writes through a boolean mask, in forms whose shapes do not depend on the mask's values.

This is how a vision-language model puts its images' features among the tokens' embeddings. Torch's
own op walks all elements in order, so no dim of it can be split. A look-up by row can.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Require = Callable[[Tensor, str], bool]
"""Has the step raise with a message unless a condition holds, and returns whether it can."""


def scattered(target: Tensor, mask: Tensor, source: Tensor, require: Require) -> Tensor | None:
    """Returns `target.masked_scatter(mask, source)`, or None for a call that is left to torch."""
    if mask.dtype != torch.bool or source.dtype != target.dtype:
        return None
    target, rows = torch.broadcast_tensors(target, mask)
    while rows.ndim > 1 and _repeats_along_last_dim(rows):
        rows = rows[..., 0]
    width = math.prod(target.shape[rows.ndim :])
    if not rows.ndim or target.numel() == 0 or source.numel() == 0 or source.numel() % width != 0:
        return None
    table = source.reshape(source.numel() // width, width)
    if not require(rows.sum() <= table.shape[0], "masked_scatter's source has too few elements"):
        return None
    return _with_rows(target, rows, table)


def mask_in(index: Any, tensor: Tensor) -> Tensor | None:
    """Returns the mask if an index is one of a tensor's first dims, as in `[mask]` or `[mask, :]`."""
    mask, *others = index if type(index) is tuple and index else (index,)
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        return None
    are_whole = all(type(each) is slice and _is_whole(each) for each in others)
    fits = mask.ndim + len(others) <= tensor.ndim and mask.shape == tensor.shape[: mask.ndim]
    return mask if are_whole and fits else None


def assigned(target: Tensor, index: Any, value: Any, require: Require) -> Tensor | None:
    """Returns `target` after `target[index] = value`, or None for a call that is left to torch."""
    mask = mask_in(index, target)
    if mask is None or not isinstance(value, Tensor):
        return None
    row_shape = target.shape[mask.ndim :]
    if value.ndim <= len(row_shape):
        return torch.where(widened(mask, target), value.to(target.dtype), target)
    has_rows = mask.ndim and value.shape[1:] == row_shape and value.dtype == target.dtype
    if not has_rows or target.numel() == 0 or value.numel() == 0:
        return None
    count = value.shape[0]
    is_broadcast = torch.full((), count, device=mask.device) == 1
    if not require(
        is_broadcast | (mask.sum() == count), "x[mask] = y needs one row of y for each True"
    ):
        return None
    return _with_rows(target, mask, value.reshape(count, math.prod(row_shape)))


def _with_rows(target: Tensor, mask: Tensor, table: Tensor) -> Tensor:
    """Returns `target` with the rows of `table`, in order, where a mask of its first dims is true."""
    # Counting within the first dim's entries first leaves only their totals to pass between ranks.
    within = mask.reshape(mask.shape[0], -1).cumsum(1)
    totals = within[:, -1:]
    places = (within + (totals.cumsum(0) - totals) - 1).view(mask.shape)
    # With equal indices in the other rows, `skip-rows` can see which examples begin alike.
    places = torch.where(mask, places, 0).clamp(max=table.shape[0] - 1)
    picked = torch.nn.functional.embedding(places, table).view(target.shape)
    return torch.where(widened(mask, target), picked, target)


def widened(mask: Tensor, like: Tensor) -> Tensor:
    """Returns a mask of the first dims of `like`, in a shape that broadcasts to that."""
    return mask[(..., *[None] * (like.ndim - mask.ndim))]


def _is_whole(part: slice) -> bool:
    return part.start is None and part.stop is None and part.step is None


def _repeats_along_last_dim(mask: Tensor) -> bool:
    stride = mask.stride(-1)
    return type(stride) is int and stride == 0
