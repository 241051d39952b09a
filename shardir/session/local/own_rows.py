"""Autograd across the border between a rank's own rows and the global batch.

Each rank calls `backward()` on a loss of its own. What is differentiated is the mean of these
losses, each weighted by the rank's share of the rows. For a loss that is a mean over rows, that is
the loss of one device on the global batch.
"""

from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from shardir.comm.world import World
from shardir.dialects.dist.mesh import Mesh
from shardir.eager.live.tensor import LiveTensor
from shardir.session.local.row_shares import RowShares, summed_over_ranks

_Gradients = tuple[torch.Tensor | None, ...]

_OUTSIDE = (
    "with local=True, a parameter outside the distributed model sees only one rank's rows, so its "
    "copies would drift apart. Make it a part of the model"
)


class OwnRows(torch.autograd.Function):
    """From an output of the global batch to this rank's rows of it."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, shares: RowShares, weight: float) -> torch.Tensor:
        ctx.shares = shares
        ctx.weight = weight
        return shares.own(output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> _Gradients:  # pyright: ignore
        _watch_outside_parameters(ctx.shares.world)
        return ctx.shares.joined(gradient * ctx.weight), None, None


class JoinedRows(torch.autograd.Function):
    """From this rank's rows of an input to the input of the global batch."""

    @staticmethod
    def forward(
        ctx: Any, own: torch.Tensor, shares: RowShares, weight: float, fill: float
    ) -> torch.Tensor:
        ctx.shares = shares
        ctx.weight = weight
        ctx.device = own.device
        return shares.joined(own, fill)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> _Gradients:  # pyright: ignore
        _watch_outside_parameters(ctx.shares.world)
        return (ctx.shares.own(gradient) / ctx.weight).to(ctx.device), None, None, None


class SharedOutput(torch.autograd.Function):
    """Passes on an output without rows, such as the loss, and averages the ranks' gradients."""

    @staticmethod
    def forward(
        ctx: Any, output: torch.Tensor, world: World, mesh: Mesh, weight: float
    ) -> torch.Tensor:
        ctx.place = world, mesh
        ctx.weight = weight
        return output.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> _Gradients:  # pyright: ignore
        term = gradient.double() * ctx.weight  # so that equal gradients come back unchanged
        return summed_over_ranks(term, *ctx.place).first.to(gradient.dtype), None, None, None


_watching: list[RemovableHandle] = []
"""The optimizers' hook, from a backward pass through a rank's own rows until the next call."""


def stop_watching_outside_parameters() -> None:
    """Removes the hook that the last backward pass has added, if any."""
    while _watching:
        _watching.pop().remove()


def _watch_outside_parameters(world: World) -> None:
    """Has the ranks compare the gradients of ordinary parameters before an optimizer uses them."""

    def compare(optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        for parameter in parameters:
            if not isinstance(parameter, LiveTensor) and parameter.grad is not None:
                name = f"the gradient of an ordinary parameter of shape {list(parameter.shape)}"
                world.expect_equal(name, parameter.grad, _OUTSIDE)

    if not _watching:
        _watching.append(register_optimizer_step_pre_hook(compare))
