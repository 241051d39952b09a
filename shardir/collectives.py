"""Collectives for the function of a `shardir.manual` region. All are differentiable.

An axis is given by its name in the mesh. On one device every axis has size 1, so the same function
runs without shardir. Each returns a new tensor.
"""

import torch
from torch import Tensor

from shardir.dialects.dist.mesh import Axis
from shardir.dialects.rules.rule import wrap_dim
from shardir.frontend.tracing.manual import collectives as traced
from shardir.frontend.tracing.manual.regions import current_placing
from shardir.support.errors import ShardirError

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "axis_index",
    "axis_size",
    "reduce_scatter",
    "shift",
]


def all_reduce(x: Tensor, axis: str, op: str = "sum") -> Tensor:
    """Returns the "sum", "mean", "max" or "min" of the ranks' tensors, on each of them."""
    if op not in traced.REDUCTIONS:
        raise ShardirError(
            f"op must be one of {', '.join(map(repr, traced.REDUCTIONS))}, not {op!r}"
        )
    along = _summed_axis(x, axis) if op == "sum" else _axis(x, axis)
    return traced.all_reduce(x, along, op) if along else x.clone()


def all_gather(x: Tensor, axis: str, dim: int = 0) -> Tensor:
    """Returns the ranks' tensors, concatenated along `dim`, on each of them."""
    along = _axis(x, axis)
    dim = _dim(x, dim)
    return traced.all_gather(x, along, dim) if along else x.clone()


def reduce_scatter(x: Tensor, axis: str, dim: int = 0) -> Tensor:
    """Returns this rank's part, along `dim`, of the sum of the ranks' tensors."""
    along = _summed_axis(x, axis)
    dim = _dim(x, dim)
    return traced.reduce_scatter(x, along, dim) if along else x.clone()


def all_to_all(x: Tensor, axis: str, split_dim: int = 0, concat_dim: int = 0) -> Tensor:
    """Sends each rank its part of `split_dim`, and concatenates what arrives along `concat_dim`."""
    along = _axis(x, axis)
    dims = _dim(x, split_dim), _dim(x, concat_dim)
    return traced.all_to_all(x, along, *dims) if along else x.clone()


def shift(x: Tensor, axis: str, by: int = 1) -> Tensor:
    """Returns the tensor of the rank `by` places before this one, around a ring."""
    if not isinstance(by, int):
        raise ShardirError(f"by must be an int, not {by!r:.100}")
    along = _axis(x, axis)
    return traced.shift(x, along, by) if along else x.clone()


def axis_index(axis: str) -> Tensor:
    """Returns this rank's position along an axis, as an integer tensor with no dims.

    It is no Python number, since the function's Python runs once for all ranks.
    """
    _check_name(axis)
    placing = current_placing()
    if placing is None:
        return torch.zeros((), dtype=torch.int64)
    along = placing.axis(axis)
    if along.size == 1:
        return torch.zeros((), dtype=torch.int64, device=placing.recorder.device)
    return traced.axis_index(along, placing.recorder.device)


def axis_size(axis: str) -> int:
    """Returns the number of ranks along an axis."""
    _check_name(axis)
    placing = current_placing()
    return placing.axis(axis).size if placing else 1


def _axis(x: object, name: str) -> Axis | None:
    """Returns the axis of a collective, or None if it has only one rank."""
    if not isinstance(x, Tensor):
        raise ShardirError(f"a collective takes a tensor, not a {type(x).__name__}")
    _check_name(name)
    placing = current_placing()
    axis = placing.axis(name) if placing else None
    return axis if axis and axis.size > 1 else None


def _summed_axis(x: Tensor, name: str) -> Axis | None:
    axis = _axis(x, name)
    if axis and (placing := current_placing()):
        placing.refuse_second_sum(x, axis)
    return axis


def _check_name(axis: object) -> None:
    if not isinstance(axis, str):
        raise ShardirError(f"an axis is given by its name, such as 'tp', not as {axis!r:.100}")


def _dim(x: Tensor, dim: int) -> int:
    if not x.ndim:
        raise ShardirError("this collective works along a dim, but the tensor has none")
    return wrap_dim(dim, x.ndim)
