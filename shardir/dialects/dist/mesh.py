"""Process meshes: named axes, and the order of the processes along them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from shardir.dialects.dist.axes import MICROBATCH_AXIS, RESERVED_AXES, Axis, AxisRole
from shardir.support.errors import ShardirError

MAX_RANKS = 1 << 16
MAX_AXES = 16

_NAME = re.compile(r"(?!_$)[A-Za-z_][A-Za-z0-9_]*(\.[0-9]+)?")

Coords = Mapping[str, int]
"""A position in the mesh: the coordinate along each axis, by the axis's name."""


class Mesh:
    """A grid of processes: `Mesh(dp=2, tp=2)`. The last axis varies fastest.

    `ranks` lists the process at each position of the grid, in row-major order.
    """

    __slots__ = ("_hash", "_order", "axes", "name")

    def __init__(self, *, ranks: Sequence[int] | None = None, **sizes: int) -> None:
        axes = [Axis(name, size) for name, size in sizes.items()]
        for axis in axes:
            if axis.base_name in RESERVED_AXES:
                raise ShardirError(f"the axis name {axis.base_name!r} is reserved; choose another")
        self._define(axes, ranks, "m")

    @classmethod
    def of(cls, axes: Iterable[Axis], ranks: Sequence[int] | None = None, name: str = "m") -> Mesh:
        """Makes a mesh for the compiler, which unlike a user's may have the microbatch axis."""
        mesh = cls.__new__(cls)
        mesh._define(list(axes), ranks, name)
        return mesh

    def _define(self, axes: list[Axis], ranks: Sequence[int] | None, name: str) -> None:
        _check_axes(axes)
        self.axes: tuple[Axis, ...] = tuple(axes)
        self.name = name
        self._order = None if ranks is None else _checked_order(ranks, self.size)
        self._hash = hash((self.axes, self._order, name))

    @property
    def process_axes(self) -> tuple[Axis, ...]:
        """The axes that hold processes: all but the microbatch axis."""
        return tuple(axis for axis in self.axes if not axis.is_microbatch)

    @property
    def size(self) -> int:
        """The number of processes."""
        return math.prod(axis.size for axis in self.process_axes)

    @property
    def ranks(self) -> Sequence[int]:
        return self._order or range(self.size)

    def resolve(self, name: str) -> tuple[Axis, ...]:
        """Returns the axis called `name`, or its parts (`tp.0`, `tp.1`) if it has been split."""
        found = self._named(name)
        if not found:
            raise ShardirError(f"unknown axis {name!r}; the mesh is <{self.notation}>")
        return found

    def has(self, name: str) -> bool:
        return bool(self._named(name))

    def size_of(self, name: str) -> int:
        """Returns the length of an axis, which is 1 if the mesh does not have it."""
        return math.prod(axis.size for axis in self._named(name))

    def _named(self, name: str) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if name in (axis.name, axis.base_name))

    def axes_for(self, role: AxisRole) -> tuple[Axis, ...]:
        """Returns the axes that have a role, in the mesh's order."""
        return tuple(axis for axis in self.axes if axis.has_role(role))

    def size_for(self, role: AxisRole) -> int:
        """Returns the degree of that kind of parallelism, which is 1 if no axis has the role."""
        return math.prod(axis.size for axis in self.axes_for(role))

    def slice_at(self, name: str, index: int) -> list[tuple[Axis, int]]:
        """Returns the coordinate of each part of an axis at `index` along it."""
        at: list[tuple[Axis, int]] = []
        for axis in reversed(self.resolve(name)):
            index, coordinate = divmod(index, axis.size)
            at.append((axis, coordinate))
        return at

    def coords(self, rank: int, microbatch: int = 0) -> dict[str, int]:
        """Returns a rank's position in the mesh, while it works on `microbatch`."""
        if not 0 <= rank < self.size:
            raise ShardirError(
                f"rank {rank} is not in the mesh <{self.notation}> of {self.size} ranks"
            )
        position = self.ranks.index(rank)
        coords = {MICROBATCH_AXIS: microbatch}
        for axis in reversed(self.process_axes):
            position, coords[axis.name] = divmod(position, axis.size)
        return coords

    def rank_at(self, coords: Coords) -> int:
        return self.ranks[position_along(self.process_axes, coords)]

    def group(self, axes: Sequence[Axis], rank: int) -> list[int]:
        """Returns the ranks that differ from `rank` only along `axes`, in the order of their
        coordinates.
        """
        here = self.coords(rank)
        return [self.rank_at(here | there) for there in grid(axes)]

    def with_axes(self, axes: Iterable[Axis]) -> Mesh:
        """Returns the same processes in the same order, seen through other axes."""
        return Mesh.of(axes, self._order, self.name)

    @property
    def notation(self) -> str:
        return ", ".join(f"{axis.name} = {axis.size}" for axis in self.axes)

    spelling = notation
    """Another name, which programs written for version 0.1 may use."""

    def __str__(self) -> str:
        return f"<{self.notation}>" + (f" ranks {list(self._order)}" if self._order else "")

    def __repr__(self) -> str:
        fields = [f"{axis.name}={axis.size}" for axis in self.axes]
        if self._order:
            fields.append(f"ranks={list(self._order)}")
        return f"Mesh({', '.join(fields)})"

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Mesh)
            and (self.axes, self._order, self.name) == (other.axes, other._order, other.name)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        # `Mesh.of` computes the hash again, since that of a string differs between processes.
        return Mesh.of, (self.axes, self._order, self.name)


def grid(axes: Sequence[Axis]) -> Iterator[dict[str, int]]:
    """Yields every combination of coordinates along `axes`, the last varying fastest."""
    names = [axis.name for axis in axes]
    for indices in itertools.product(*(range(axis.size) for axis in axes)):
        yield dict(zip(names, indices, strict=True))


def position_along(axes: Iterable[Axis], coords: Coords) -> int:
    """Returns the place of `coords` in `grid(axes)`."""
    position = 0
    for axis in axes:
        position = position * axis.size + coords[axis.name]
    return position


def _check_axes(axes: Sequence[Axis]) -> None:
    if not 1 <= len(axes) <= MAX_AXES:
        raise ShardirError(
            f"a mesh has 1 to {MAX_AXES} axes, as in Mesh(dp=2), but this one has {len(axes)}"
        )
    names = [axis.name for axis in axes]
    for axis in axes:
        name, size = axis
        if not _NAME.fullmatch(name):
            raise ShardirError(f"{name!r} cannot name an axis; use letters, digits and underscores")
        is_whole_and_part = name != axis.base_name and axis.base_name in names
        if names.count(name) > 1 or is_whole_and_part:
            raise ShardirError(f"axis {name!r} is repeated in the mesh")
        if axis.has_role(AxisRole.MICROBATCH) and not axis.is_microbatch:
            raise ShardirError(f"the microbatch axis cannot be split, as {name!r} asks")
        if type(size) is not int or size < 1:
            raise ShardirError(
                f"the size of axis {name!r} must be a positive integer, not {size!r}"
            )
    processes = math.prod(axis.size for axis in axes if not axis.is_microbatch)
    if max(processes, *(size for _, size in axes)) > MAX_RANKS:
        raise ShardirError(f"the mesh is too large: the limit is {MAX_RANKS} ranks")


def _checked_order(ranks: Sequence[int], size: int) -> tuple[int, ...] | None:
    """Returns an order of ranks as a tuple, or None if it is the default order."""
    order = tuple(ranks) if isinstance(ranks, Iterable) else ()
    if any(type(rank) is not int for rank in order) or sorted(order) != list(range(size)):
        raise ShardirError(f"ranks must list each of 0 to {size - 1} once, but is {ranks!r}")
    return None if order == tuple(range(size)) else order
