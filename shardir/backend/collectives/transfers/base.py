"""What all transfers have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch

from shardir.backend.collectives.interface import Comm, Wait
from shardir.backend.collectives.packing import Packing, Tensors
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Coords
from shardir.passes.resharding import Collective
from shardir.passes.resharding.pieces import pieces
from shardir.support.caches import shape_cache

Pending = Callable[[], Tensors]
"""Waits for work that has started, and returns its results."""


class Transfer:
    """One rank's side of some collectives of one kind and one dtype, which run as one.

    A call starts it, and returns a `Pending`. For a tensor that the rank does not hold, it takes
    and gives `tensor([])`.
    """

    def __init__(
        self,
        collectives: Sequence[Collective],
        dtype: torch.dtype,
        coords: Coords,
        comm: Comm,
        axes: Axes | None = None,
    ) -> None:
        """`coords` is the rank's place in the mesh.

        `axes` is needed for layouts whose symbols have got their values, since a dim of size 0 no
        longer names its axes.
        """
        self.collectives = collectives
        self.coords = coords
        self.comm = comm
        self.dtype = dtype
        self.source = collectives[0].source
        self.target = collectives[0].target
        self.axes = collectives[0].axes if axes is None else axes
        self.shapes = [each.target.held_shape(coords) for each in collectives]
        """The shapes of the results on this rank."""
        self.takes_part = self.source.holds(coords) or self.target.holds(coords)
        self.prepare()

    def prepare(self) -> None:
        """Works out, once, all that does not depend on the tensors' values."""

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        """Starts the transfer. A gather writes its results to the contiguous `into`, if given."""
        raise NotImplementedError

    def _packing(self, pairs: Iterable[tuple[Layout, Layout]], aligned: bool = False) -> Packing:
        """Returns the packing that cuts each pair's first layout by the shards of its second."""
        place = tuple(self.coords.items())
        return _packing(tuple(pairs), self.axes, place, self.dtype if aligned else None)


@shape_cache
def _packing(
    pairs: tuple[tuple[Layout, Layout], ...],
    axes: Axes,
    place: tuple[tuple[str, int], ...],
    aligned_as: torch.dtype | None,
) -> Packing:
    """Builds a packing. That visits every rank of the group, so repeated layers share it."""
    coords = dict(place)
    rows = {pair: list(pieces(*pair, axes, coords).values()) for pair in set(pairs)}
    shapes = [mine.held_shape(coords) for mine, _ in pairs]
    return Packing(shapes, [rows[pair] for pair in pairs], aligned_as)


def after(wait: Wait, results: Tensors) -> Pending:
    """Returns a `Pending` that gives `results` as they are once `wait` has returned."""

    def finish() -> Tensors:
        wait()
        return results

    return finish


def unpacked_after(
    wait: Wait, packing: Packing, buffer: torch.Tensor, into: Tensors | None
) -> Pending:
    """Returns a `Pending` that unpacks `buffer` once `wait` has returned."""

    def finish() -> Tensors:
        wait()
        if packing.is_flat:  # then `buffer` already is the memory of `into`
            return into or [buffer.view(packing.shapes[0])]
        return packing.unpack(buffer, into)

    return finish
