"""Refusing to show a wrong gradient for an output that another output was computed from.

The gradient that flows from a loss to its logits stays inside the program, so a hook on the logits
would never see it.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardir.interop.private.autograd import is_gradient_watched, will_run
from shardir.support.errors import ShardirError


def guarded(
    outputs: Sequence[torch.Tensor], sources: Mapping[int, Sequence[int]]
) -> list[torch.Tensor]:
    """Returns the outputs, each joined in autograd's graph to those that it was computed from.

    `sources` has their indices, and lists an output after its own sources.
    """
    found = list(outputs)
    for index, own in sources.items():
        tensors = [found[source] for source in own]
        found[index] = _ComputedFrom.apply(found[index], *tensors)  # pyright: ignore
    return found


def watch_copies(copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Extends the refusal from each output to the copy that the loop gets in its place."""
    by_output = {id(output): copy for output, copy in copies}
    for output, _ in copies:
        sources: list[weakref.ref[torch.Tensor]] = getattr(output.grad_fn, "sources", [])
        sources += [
            weakref.ref(by_output[id(source())]) for source in sources if id(source()) in by_output
        ]


class _ComputedFrom(torch.autograd.Function):
    """The identity on `output`. Its backward raises if the loop wants a source's gradient."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.call = output.grad_fn
        ctx.sources = [weakref.ref(source) for source in sources]
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[torch.Tensor | None, ...]:  # pyright: ignore
        sources = [source for reference in ctx.sources if (source := reference()) is not None]
        if any(map(is_gradient_watched, sources)) or not will_run(ctx.call):
            raise ShardirError(
                "a hook, retain_grad() or autograd.grad asks for the gradient of an output that "
                "another output was computed from, but that gradient stays inside the compiled "
                "backward pass; compute the loss from that output outside the model, or call the "
                "model's submodules, which run op by op"
            )
        return gradient, *[None] * len(ctx.sources)
