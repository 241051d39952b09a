"""Layouts, which say how a tensor lies on a mesh.

A layout has a split for each dim (see `dims.py`), the axes along which the tensor is partial, and
the slice of the mesh that holds it. It is written as `[dp, _], partial<sum: tp> on [pp = 1]`. Along
any axis that it does not name, the tensor is replicated.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Axes, Dim, Factor
from shardir.dialects.dist.mesh import Axis, Coords, Mesh
from shardir.dialects.sizes import Size, Values, estimate, evaluate, symbols_in
from shardir.support.caches import shape_cache
from shardir.support.errors import ShardirError

Shape = tuple[Size, ...]
"""A tensor's sizes, which may be symbolic."""
Reduction = Literal["sum", "max", "min"]
"""How the terms of a partial value make the value."""
Slice = tuple[tuple[Axis, int], ...]
"""A slice of the mesh: the fixed coordinate of each of some axes."""


class Box(NamedTuple):
    """A dense block of a shard: where it lies in the global tensor, and where in the shard."""

    offsets: Shape
    sizes: Shape
    local_offsets: Shape


@dataclass(frozen=True, repr=False)
class Layout:
    """How a tensor of a known shape lies on a mesh.

    Build one with `Layout.of`, which makes it canonical.
    """

    mesh: Mesh
    dims: tuple[Dim, ...]
    partial: Axes
    """The true value is the `reduction` of the shards along these axes."""
    reduction: Reduction
    at: Slice
    """Ranks outside this slice of the mesh hold nothing."""

    @staticmethod
    def of(
        mesh: Mesh,
        dims: Iterable[Dim],
        partial: Iterable[Axis] = (),
        reduction: Reduction = "sum",
        at: Iterable[tuple[Axis, int]] = (),
    ) -> Layout:
        """Makes a layout from the split of each dim. `parse_layout` makes one from text."""
        return _canonical(mesh, tuple(dims), tuple(partial), reduction, tuple(at))

    @staticmethod
    def replicated(mesh: Mesh, shape: Sequence[int], at: Slice = ()) -> Layout:
        """Returns the layout in which every rank holds the whole tensor."""
        return Layout.of(mesh, map(algebra.whole, shape), at=at)

    @property
    def is_replicated(self) -> bool:
        """Whether every rank holds the whole tensor."""
        return not (self.split_axes or self.partial or self.at)

    def with_dims(self, dims: Iterable[Dim]) -> Layout:
        return Layout.of(self.mesh, dims, self.partial, self.reduction, self.at)

    def with_dim(self, index: int, dim: Dim) -> Layout:
        return self.with_dims((*self.dims[:index], dim, *self.dims[index + 1 :]))

    def with_partial(self, partial: Iterable[Axis], reduction: Reduction | None = None) -> Layout:
        """Returns the same split, partial along just these axes."""
        return Layout.of(self.mesh, self.dims, partial, reduction or self.reduction, self.at)

    def on(self, at: Iterable[tuple[Axis, int]]) -> Layout:
        """Returns the same split on another slice of the mesh."""
        return Layout.of(self.mesh, self.dims, self.partial, self.reduction, at)

    def without_stage(self) -> Layout:
        """Returns the same split on every pipeline stage."""
        at = [(axis, index) for axis, index in self.at if not axis.has_role(AxisRole.PIPELINE)]
        return self.on(at)

    def seen_on(self, mesh: Mesh) -> Layout:
        """Returns the same layout on a mesh that has gained an axis, or has had one split."""
        dims = (tuple(Factor(size, _resolved(mesh, own)) for size, own in dim) for dim in self.dims)
        at = (item for axis, index in self.at for item in mesh.slice_at(axis.name, index))
        return Layout.of(mesh, dims, _resolved(mesh, self.partial), self.reduction, at)

    def without(self, axes: Iterable[Axis]) -> Layout:
        """Returns the layout replicated along `axes`, whether they split it or were partial."""
        gone = frozenset(axes)
        dims = (algebra.without(dim, gone) for dim in self.dims)
        partial = (axis for axis in self.partial if axis not in gone)
        return Layout.of(self.mesh, dims, partial, self.reduction, self.at)

    @cached_property
    def shape(self) -> Shape:
        return tuple(map(algebra.size_of, self.dims))

    @cached_property
    def split_axes(self) -> Axes:
        """The axes that split any dim."""
        return tuple(axis for dim in self.dims for axis in algebra.axes_of(dim))

    @cached_property
    def replica_axes(self) -> Axes:
        """The axes along which ranks hold copies."""
        used = {*self.split_axes, *self.partial, *(axis for axis, _ in self.at)}
        return tuple(axis for axis in self.mesh.axes if axis not in used and axis.size > 1)

    @cached_property
    def pipeline_rank(self) -> int | None:
        """The coordinate along the pipeline's axis that holds the tensor, or None if all do."""
        return next((index for axis, index in self.at if axis.has_role(AxisRole.PIPELINE)), None)

    @cached_property
    def first_shard(self) -> Size:
        """The number of elements of the first shard, which no other exceeds."""
        return math.prod(self.local_shape({axis.name: 0 for axis in self.split_axes}))

    @cached_property
    def largest_shard(self) -> int:
        """`first_shard` as a plain int, for costs: with symbols, at their examples."""
        return estimate(self.first_shard)

    def evaluated(self, values: Values) -> Layout:
        """Returns the layout in a step that gives the symbols these values."""
        names = self._symbol_names
        return _evaluated(self, *map(values.__getitem__, names)) if names else self

    @cached_property
    def _symbol_names(self) -> tuple[str, ...]:
        sizes = [factor.size for dim in self.dims for factor in dim]
        return tuple(symbol.name for symbol in symbols_in(sizes))

    @property
    def at_examples(self) -> Layout:
        """The layout with each symbol at its example."""
        return self.with_dims(
            tuple(Factor(estimate(size), axes) for size, axes in dim) for dim in self.dims
        )

    def holds(self, coords: Coords) -> bool:
        """Returns whether the rank at `coords` is in the layout's slice of the mesh."""
        return not self.at or all(coords[axis.name] == index for axis, index in self.at)

    def local_shape(self, coords: Coords) -> Shape:
        """Returns the shape of the shard at `coords`, whatever the slice of the mesh."""
        return tuple(algebra.local_size(dim, coords) for dim in self.dims)

    def held_shape(self, coords: Coords) -> Shape:
        """Returns the shape of a rank's tensor, which is `(0,)` outside the slice of the mesh."""
        return self.local_shape(coords) if self.holds(coords) else (0,)

    def boxes(self, coords: Coords) -> list[Box]:
        """Returns the blocks of the global tensor that the rank at `coords` holds."""
        if not self.holds(coords):
            return []
        per_dim = []
        for dim in self.dims:
            runs = algebra.runs(dim, coords)
            # A rank's runs along one dim are all of one length.
            per_dim.append([(run.start, len(run), i * len(run)) for i, run in enumerate(runs)])
        return [
            Box(
                offsets=tuple(offset for offset, _, _ in edges),
                sizes=tuple(size for _, size, _ in edges),
                local_offsets=tuple(local for _, _, local in edges),
            )
            for edges in itertools.product(*per_dim)
        ]

    def contains(self, other: Layout) -> bool:
        """Returns whether each rank can cut its part of `other` out of its own part of this."""
        return (
            (self.partial, self.reduction) == (other.partial, other.reduction)
            and set(self.at) <= set(other.at)
            and all(map(algebra.contains, self.dims, other.dims))
        )

    @property
    def slice_notation(self) -> str:
        if not self.at:
            return ""
        return "[" + ", ".join(f"{axis.name} = {index}" for axis, index in self.at) + "]"

    @property
    def notation(self) -> str:
        """The bracket notation, without the mesh."""
        dims = f"[{', '.join(map(algebra.format_dim, self.dims))}]"
        if not self.partial:
            return dims
        return f"{dims}, partial<{self.reduction}: {algebra.format_axes(self.partial)}>"

    def __repr__(self) -> str:
        return self.notation + (f" on {self.slice_notation}" if self.at else "")

    @cached_property
    def _hash(self) -> int:
        return hash((self.mesh, self.dims, self.partial, self.reduction, self.at))

    def __hash__(self) -> int:
        return self._hash


def format_shapes(shapes: Iterable[Sequence[Size]]) -> str:
    """Formats shapes for a message, as `[4, 8], [8]`."""
    return ", ".join(str(list(shape)) for shape in shapes)


def _resolved(mesh: Mesh, axes: Axes) -> Axes:
    return tuple(part for axis in axes for part in mesh.resolve(axis.name))


@shape_cache
def _canonical(
    mesh: Mesh, dims: tuple[Dim, ...], partial: Axes, reduction: Reduction, at: Slice
) -> Layout:
    """Returns a layout with canonical dims, and its other axes in the mesh's order.

    Axes of size 1 are dropped.
    """
    used = [
        *(axis for dim in dims for axis in algebra.axes_of(dim)),
        *partial,
        *(axis for axis, _ in at),
    ]
    if repeated := [axis for axis in used if used.count(axis) > 1]:
        raise ShardirError(
            f"axis {repeated[0].name!r} is repeated; an axis appears at most once in a layout"
        )
    pending = tuple(axis for axis in mesh.axes if axis in partial and axis.size > 1)
    fixed = [(axis, index) for axis, index in at if axis.size > 1]
    fixed.sort(key=lambda item: mesh.axes.index(item[0]))
    dims = tuple(map(algebra.canonical, dims))
    return _interned(Layout(mesh, dims, pending, reduction if pending else "sum", tuple(fixed)))


@shape_cache
def _evaluated(layout: Layout, *numbers: int) -> Layout:
    """Does `Layout.evaluated`, once for all tensors of one layout, as those of a KV cache are."""
    values = dict(zip(layout._symbol_names, numbers, strict=True))
    return layout.with_dims(
        tuple(Factor(evaluate(size, values), axes) for size, axes in dim) for dim in layout.dims
    )


@shape_cache
def _interned(layout: Layout) -> Layout:
    """Returns one object for all equal layouts, so that the caches' keys compare by identity."""
    return layout
