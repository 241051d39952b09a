"""The pieces that ranks hand each other in a reshard: where one rank's shard meets another's.

The back end packs and unpacks these, and `Collective.sent` counts them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.layout import Layout, Shape
from shardir.dialects.dist.mesh import Coords, grid
from shardir.support.caches import shape_cache

Runs = tuple[range, ...]
"""Positions along one dim, as ascending ranges."""

_Place = tuple[tuple[str, int], ...]
"""A rank's coordinates on just the axes of one dim. Ranks with equal ones share cached results."""


class Piece(NamedTuple):
    """A part of a shard: the positions that it takes along each of the shard's dims."""

    within: Shape
    """The shape of the shard."""
    runs: tuple[Runs, ...]

    @property
    def shape(self) -> Shape:
        return tuple(sum(map(len, runs)) for runs in self.runs)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def shared(layout: Layout, coords: Coords, other: Layout, other_coords: Coords) -> Piece | None:
    """Returns the part of one shard that another shard has too, or None if there is none."""
    if not (layout.holds(coords) and other.holds(other_coords)):
        return None
    runs = tuple(
        _shared_runs(dim, _place(dim, coords), other_dim, _place(other_dim, other_coords))
        for dim, other_dim in zip(layout.dims, other.dims, strict=True)
    )
    return Piece(layout.local_shape(coords), runs) if all(runs) else None


def pieces(layout: Layout, other: Layout, axes: Axes, coords: Coords) -> dict[int, Piece | None]:
    """Returns the part of this rank's shard in `layout` that each peer's shard in `other` has.

    The peers are the group along `axes`, this rank included, in ascending order.
    """
    group = ({**coords, **along} for along in grid(axes))
    peers = {layout.mesh.rank_at(there): there for there in group}
    return {peer: shared(layout, coords, other, peers[peer]) for peer in sorted(peers)}


def _place(dim: Dim, coords: Coords) -> _Place:
    return tuple((axis.name, coords[axis.name]) for axis in algebra.axes_of(dim))


@shape_cache
def _shared_runs(dim: Dim, place: _Place, other: Dim, other_place: _Place) -> Runs:
    """Returns the positions in one shard of a dim that another has too, in the fewest runs."""
    mine = algebra.runs(dim, dict(place))
    theirs = algebra.runs(other, dict(other_place))
    merged: list[range] = []
    for run in _intersections(mine, theirs):
        if merged and merged[-1].stop == run.start:
            merged[-1] = range(merged[-1].start, run.stop)
        else:
            merged.append(run)
    return tuple(merged)


def _intersections(mine: Sequence[range], theirs: Sequence[range]) -> Iterator[range]:
    """Yields the indices that both lists hold, as positions in the shard that stores `mine`."""
    i = j = 0
    stored_before = 0  # the length of mine[:i]
    while i < len(mine) and j < len(theirs):
        start = max(mine[i].start, theirs[j].start)
        stop = min(mine[i].stop, theirs[j].stop)
        if start < stop:
            shift = stored_before - mine[i].start
            yield range(start + shift, stop + shift)
        if mine[i].stop <= theirs[j].stop:
            stored_before += len(mine[i])
            i += 1
        else:
            j += 1
