"""Runs one direction of one recurrent layer in torch's own kernel, which is oneDNN's or cuDNN's.

What those keep for their backward pass has a size that no type could declare. So it stays in an
autograd graph, which `Recurrence.recorded` hands out.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardir.interop.private.kernels import with_autograd


class RecordedRun(NamedTuple):
    """One run of a layer, with autograd's graph from its `inputs` to its `results`."""

    inputs: Sequence[Tensor]
    results: Sequence[Tensor]

    def backward(self, grads: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Returns the gradients of the inputs, given those of the results, and frees the graph."""
        with with_autograd():
            return gradients_of(self.inputs, self.results, grads)


@dataclass(frozen=True)
class Recurrence:
    """A kind of layer. Its operands are the input, then the first states, then the weights."""

    cell: str
    has_biases: bool
    autocast: torch.dtype | None

    @property
    def states(self) -> int:
        return 2 if self.cell == "lstm" else 1

    def forward(
        self, operands: Sequence[Tensor], kernel: Callable[..., Any] | None = None
    ) -> tuple[Tensor, ...]:
        """Returns the outputs of all positions, and then the last states.

        `kernel` takes the place of `torch.lstm`, or of the function for another cell.
        """
        x, *others = (operand.contiguous() for operand in operands)
        state = others[: self.states]
        weights = others[self.states :]
        # cuDNN warns that it copies weights which are not parts of one buffer.
        quiet = warnings.catch_warnings(action="ignore") if x.is_cuda else nullcontext()
        casting = torch.autocast(x.device.type, self.autocast, self.autocast is not None, False)
        with quiet, casting:
            return (kernel or getattr(torch, self.cell))(
                x,
                state if self.cell == "lstm" else state[0],
                weights,
                self.has_biases,
                num_layers=1,
                dropout=0.0,
                train=torch.is_grad_enabled(),
                bidirectional=False,
                batch_first=False,
            )

    def recorded(self, operands: Sequence[Tensor], wanted: Sequence[bool]) -> RecordedRun:
        """Runs the layer so that the gradients of the `wanted` operands can follow."""
        with with_autograd():
            pairs = zip(operands, wanted, strict=True)
            leaves = [operand.detach().requires_grad_(is_wanted) for operand, is_wanted in pairs]
            return RecordedRun(list(compress(leaves, wanted)), self.forward(leaves))


def gradients_of(
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    grads: Sequence[Tensor],
    create_graph: bool = False,
) -> tuple[Tensor, ...]:
    """Differentiates a layer. A result may be in another dtype than its gradient, or be constant."""
    seeded = [
        (result, grad.to(result.dtype).contiguous())
        for result, grad in zip(results, grads, strict=True)
        if result.requires_grad
    ]
    roots, seeds = zip(*seeded, strict=True)
    return torch.autograd.grad(
        roots, inputs, seeds, create_graph=create_graph, materialize_grads=True
    )
