"""The `.grad` of tensors that outlive a trace.

A trace runs a real `backward()`, since a gradient may arrive only through `.grad`: a re-entrant
checkpoint or a tiled layer runs a backward pass of its own inside the outer one. Autograd then also
reaches tensors that the code holds by a reference of its own, and these must be left as they were.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.autograd.graph import Node

from shardir.interop.private import tracing as internals


class SavedGradients:
    """Clears the `.grad` of leaf tensors, and puts it back on exit."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def clear(
        self,
        tensors: Iterable[torch.Tensor],
        unless: Callable[[torch.Tensor], bool] = lambda _: False,
    ) -> None:
        """Clears each leaf that a backward pass from `tensors` could reach, but none twice."""
        for leaf in leaves_behind(tensors):
            if id(leaf) not in self._saved and not unless(leaf):
                self._saved[id(leaf)] = leaf, leaf.grad
                leaf.grad = None

    def __enter__(self) -> "SavedGradients":
        return self

    def __exit__(self, *_: object) -> None:
        for leaf, gradient in self._saved.values():
            leaf.grad = gradient


def leaves_behind(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yields the leaves whose `.grad` a backward pass from `tensors` would add to."""
    pending: list[Any] = []
    for tensor in tensors:
        if tensor.grad_fn is not None:
            pending.append(tensor.grad_fn)
        elif tensor.requires_grad:
            yield tensor
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node.name() == "torch::autograd::AccumulateGrad":
            yield node.variable
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)


def nodes_since(start: int, roots: Iterable[Node | None]) -> set[Node]:
    """Returns the nodes behind `roots` that autograd has made since the one numbered `start`."""
    made = range(start + 1, internals.newest_autograd_node() + 1)
    found: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in found and internals.number_of(node) in made:
            found.add(node)
            pending += (following for following, _ in node.next_functions)
    return found
