"""The ops with which a trace records constraints, and the edges of what differs between ranks."""

# An autograd function's `forward` and `backward` are narrower than their base's.
# pyright: reportIncompatibleMethodOverride=false

from typing import Any

import torch
from torch import Tensor

from shardir.dialects.dist.mesh import Axis
from shardir.frontend.tracing.recorder import Traced, storage_of, value_of

_LIBRARY = torch.library.Library("shardir", "FRAGMENT")
_LIBRARY.define("constrain(Tensor x, str layout) -> Tensor")
_LIBRARY.define("stack_ranks(Tensor x, str axis, int ranks) -> Tensor")
_LIBRARY.define("unstack_ranks(Tensor x, str axis) -> Tensor")
_LIBRARY.impl("constrain", lambda x, layout: x.clone(), "CompositeExplicitAutograd")
_LIBRARY.impl("stack_ranks", lambda x, axis, ranks: x.new_empty((ranks, *x.shape)), "Meta")
_LIBRARY.impl("unstack_ranks", lambda x, axis: x.new_empty(x.shape[1:]), "Meta")
_OPS: Any = torch.ops.shardir


def manual_axes(tensor: Tensor) -> frozenset[Axis]:
    """Returns the manual axes along which a tensor differs between ranks."""
    return value_of(tensor).manual if isinstance(tensor, Traced) else frozenset()


def constrained(x: Tensor, layout: str) -> Traced:
    """Returns `x` under a constraint, which also holds for its gradient."""
    result: Any = _Constrain.apply(x, layout)
    return result


def stack(x: Tensor, axis: Axis) -> Tensor:
    """Returns the values that the ranks along `axis` have for `x`, along a new first dim."""
    result: Any = _Stack.apply(x, axis)
    return result


def unstack(x: Tensor, axis: Axis) -> Tensor:
    """Returns `x[i]` on the rank with the index `i` along `axis`. All those ranks must share `x`."""
    result: Any = _Unstack.apply(x, axis)
    return result


def as_own(x: Tensor, axis: Axis) -> Tensor:
    """Returns a tensor that the ranks along `axis` share as one of which each has its own."""
    return unstack(x.expand(axis.size, *x.shape), axis)


def note_alias(original: Tensor, copy: Tensor) -> None:
    """Notes that two tensors, which the trace keeps apart, are one on one device."""
    if isinstance(original, Traced) and isinstance(copy, Traced):
        storage_of(original).join(storage_of(copy))


class _Constrain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: str) -> Tensor:
        ctx.layout = layout
        return _OPS.constrain(x, layout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return constrained(gradient, ctx.layout), None


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return _differing_along(_OPS.stack_ranks(x, axis.name, axis.size), manual_axes(x) - {axis})

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return unstack(gradient, ctx.axis), None


class _Unstack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis) -> Tensor:
        assert axis not in manual_axes(x)
        ctx.axis = axis
        return _differing_along(_OPS.unstack_ranks(x, axis.name), manual_axes(x) | {axis})

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return stack(gradient, ctx.axis), None


def _differing_along(tensor: Traced, axes: frozenset[Axis]) -> Traced:
    value = value_of(tensor)
    value.manual = axes
    value.varies = True  # so that Python, which runs once for all ranks, cannot read it
    return tensor
