"""The collectives of a manual region, each as ordinary ops on the stack of all ranks' values.

The stack is split over the axis, so `propagate` finds the communication that each stands for.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shardir.dialects.dist.mesh import Axis
from shardir.frontend.tracing.manual.markers import manual_axes, stack, unstack
from shardir.frontend.tracing.sources import error_here

REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda stacked: stacked.sum(0, dtype=stacked.dtype),
    "mean": lambda stacked: stacked.mean(0),
    "max": lambda stacked: stacked.amax(0),
    "min": lambda stacked: stacked.amin(0),
}


def all_reduce(x: Tensor, axis: Axis, reduction: str) -> Tensor:
    return REDUCTIONS[reduction](stack(x, axis))


def all_gather(x: Tensor, axis: Axis, dim: int) -> Tensor:
    return joined(stack(x, axis), dim)


def reduce_scatter(x: Tensor, axis: Axis, dim: int) -> Tensor:
    return unstack(parts_of(all_reduce(x, axis, "sum"), axis, dim), axis)


def all_to_all(x: Tensor, axis: Axis, split_dim: int, concat_dim: int) -> Tensor:
    by_target = parts_of(stack(x, axis), axis, split_dim + 1)
    return joined(unstack(by_target, axis), concat_dim)


def shift(x: Tensor, axis: Axis, by: int) -> Tensor:
    if by % axis.size == 0 or axis not in manual_axes(x):
        return x.clone()
    return unstack(stack(x, axis).roll(by, 0), axis)


def axis_index(axis: Axis, device: torch.device) -> Tensor:
    return unstack(torch.arange(axis.size, device=device), axis)


def parts_of(x: Tensor, axis: Axis, dim: int) -> Tensor:
    """Returns `x` cut along `dim` into a part for each rank, with the parts along a new first dim."""
    size = int(x.shape[dim])  # which fixes a symbolic size, so that another is checked again
    if size % axis.size:
        raise error_here(
            f"a dim of size {size} cannot be cut into {axis.size} equal parts for {axis.name!r}, "
            f"as a manual region needs; pad it to a multiple of {axis.size}"
        )
    return x.unflatten(dim, (axis.size, size // axis.size)).movedim(dim, 0)


def joined(parts: Tensor, dim: int) -> Tensor:
    """Returns the items of the first dim, concatenated along their `dim`. It undoes `parts_of`."""
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()
