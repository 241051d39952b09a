"""What a rank's graph needs of the network.

The runtime implements it twice: with real processes, and in the simulator.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Reduction
from shardir.dialects.dist.mesh import Mesh

Wait = Callable[[], object]
"""Returns once an operation's output is ready, and its input free."""

Sizes = Sequence[int]
"""A number of elements for each rank of a group."""


def done() -> None:
    """The wait of an operation that is already complete."""


class CommGroup(Protocol):
    """The collectives among some ranks. Each starts its work, and returns a `Wait` for the end.

    The ranks are in ascending order, as in torch's process groups. Every tensor is contiguous. A
    buffer with a part for each rank is flat, and the parts lie back to back.
    """

    ranks: tuple[int, ...]
    pack_limit: int
    """Copying up to this many bytes into a bucket costs less than another operation."""

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> Wait: ...

    def broadcast(self, tensor: torch.Tensor, root: int) -> Wait: ...

    def all_gather(self, out: torch.Tensor, part: torch.Tensor, sizes: Sizes) -> Wait:
        """`part` may be this rank's own part of `out`."""
        ...

    def reduce_scatter(
        self, out: torch.Tensor, parts: torch.Tensor, sizes: Sizes, reduction: Reduction
    ) -> Wait: ...

    def all_to_all(
        self, out: torch.Tensor, parts: torch.Tensor, out_sizes: Sizes, sizes: Sizes
    ) -> Wait: ...


class Comm:
    """One rank's links to the others: groups for collectives, and messages to single peers."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.sent: float = 0
        """The bytes that this rank has sent so far. Reductions count as a ring would send them."""
        self.on_caller: Callable[[Callable[[], Any]], Any] | None = None
        """Calls a function in the thread that called the step. Set if the rank has its own."""

    def group(self, mesh: Mesh, axes: Axes) -> CommGroup:
        """Returns this rank's group along `axes`.

        The first call for some axes must come from all ranks, and all must make such calls in one
        order.
        """
        raise NotImplementedError

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        """Sends a contiguous tensor, which must not change afterwards.

        This may block until the peer receives it, or return at once.
        """
        raise NotImplementedError

    def recv(self, tensor: torch.Tensor, peer: int) -> Wait:
        raise NotImplementedError

    def holds_everywhere(self, condition: bool) -> bool:
        """Whether a condition is true on all ranks that must record CUDA graphs together.

        Simulated ranks need not, so this default asks no other rank.
        """
        return condition

    def watch(self, device: torch.device) -> None:
        """Follows the replay of a CUDA graph, so that a collective that hangs in it is noticed."""
