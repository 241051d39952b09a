"""The pieces that ranks hand each other: where one rank's shard meets another's."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardir.caches import shape_cache
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.layout import Layout, Shape
from shardir.dialects.dist.mesh import Coords, grid

Runs = tuple[range, ...]


class Piece(NamedTuple):
    """A part of a shard of some shape: for each dim, the ascending runs of the positions in it."""

    within: Shape
    runs: tuple[Runs, ...]

    @property
    def shape(self) -> Shape:
        return tuple(sum(map(len, runs)) for runs in self.runs)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def shared(layout: Layout, coords: Coords, other: Layout, other_coords: Coords) -> Piece | None:
    """The part of one shard that another shard has too, or None if there is none."""
    if not (layout.holds(coords) and other.holds(other_coords)):
        return None
    runs = tuple(
        _shared_runs(dim, _place(dim, coords), other_dim, _place(other_dim, other_coords))
        for dim, other_dim in zip(layout.dims, other.dims, strict=True)
    )
    return Piece(layout.local_shape(coords), runs) if all(runs) else None


def pieces(layout: Layout, other: Layout, axes: Axes, coords: Coords) -> dict[int, Piece | None]:
    """For each rank of the group along `axes`, ascending: the part of this rank's `layout` that is in its `other`."""
    peers = {layout.mesh.rank_at(there): there for there in ({**coords, **along} for along in grid(axes))}
    return {peer: shared(layout, coords, other, peers[peer]) for peer in sorted(peers)}


def _place(dim: Dim, coords: Coords) -> tuple[tuple[str, int], ...]:
    return tuple((axis.name, coords[axis.name]) for axis in algebra.axes_of(dim))


@shape_cache
def _shared_runs(dim: Dim, place: tuple[tuple[str, int], ...], other: Dim, at: tuple[tuple[str, int], ...]) -> Runs:
    merged: list[range] = []
    for run in _intersections(algebra.runs(dim, dict(place)), algebra.runs(other, dict(at))):
        merged.append(range(merged.pop().start, run.stop) if merged and merged[-1].stop == run.start else run)
    return tuple(merged)


def _intersections(mine: Sequence[range], theirs: Sequence[range]) -> Iterator[range]:
    """The indices that both lists of runs hold, as positions in the shard that stores `mine`."""
    i = j = position = 0
    while i < len(mine) and j < len(theirs):
        start, stop = max(mine[i].start, theirs[j].start), min(mine[i].stop, theirs[j].stop)
        if start < stop:
            yield range(position + start - mine[i].start, position + stop - mine[i].start)
        if mine[i].stop <= theirs[j].stop:
            position, i = position + len(mine[i]), i + 1
        else:
            j += 1
