"""The planner's candidates, which come from the rules.

Reshapes divide a dim into factors, such as heads and head width, and `FactorClasses` calls the finest ones leaves.
Each free axis either splits a leaf that some parameter has, or splits nothing.
"""

import itertools
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis
from shardir.dialects.rules.assignment import Assignment
from shardir.passes.sharding.classes import FactorClass


class SplitPoint(NamedTuple):
    """A leaf that an axis may split."""

    dim: int
    """A tensor's dim, or a rule's factor."""
    leaf_sizes: tuple[int, ...]
    leaf: int


def splittable(leaves: Sequence[FactorClass]) -> list[FactorClass]:
    """The leaves of a parameter's dim that are worth trying. If none is, the first, since any split saves memory."""
    return [leaf for leaf in leaves if leaf.batched or not (leaf.whole or leaf.contracted)] or list(leaves[:1])


def layouts_for(base: Layout, leaves: Sequence[Sequence[FactorClass]], axes: Iterable[Axis]) -> list[Layout]:
    """`base`, with each of `axes` left out or put on a leaf. `leaves` has those of each dim."""
    places = _places(enumerate(leaves), {leaf for dim in leaves for leaf in splittable(dim)})
    free = [axis for axis in axes if axis in base.replica_axes]
    splits = (_split(base.dims, free, picks) for picks in itertools.product([None, *places], repeat=len(free)))
    return list(dict.fromkeys(base.with_dims(dims) for dims in splits if dims is not None))


def ways_to_run(
    base: Assignment, factors: Sequence[FactorClass], wanted: Set[FactorClass], axes: Axes, pending: frozenset[str]
) -> tuple[Assignment, ...]:
    """`base`, with each of `axes` left out, put on a `wanted` leaf, or, if it is `pending`, kept as a partial sum."""
    free = ((index, factor.leaves()) for index, factor in enumerate(factors) if index not in base.rule.whole)
    return _ways(base, _places(free, wanted), axes, pending)


@cache
def _ways(
    base: Assignment, places: tuple[SplitPoint, ...], axes: Axes, pending: frozenset[str]
) -> tuple[Assignment, ...]:
    free = [axis for axis in axes if all(axis in layout.replica_axes for layout in (*base.operands, *base.results))]
    choices = [[None, *places, *(base.rule.linear if axis.name in pending else ())] for axis in free]
    ways: list[Assignment] = []
    for picks in itertools.product(*choices):
        carried = tuple((axis, pick) for axis, pick in zip(free, picks, strict=True) if isinstance(pick, frozenset))
        splits = _split(base.splits, free, [pick if isinstance(pick, SplitPoint) else None for pick in picks])
        if splits is not None:
            ways.append(replace(base, splits=splits, carried=base.carried + carried))
    return tuple(dict.fromkeys(ways))


def _places(dims: Iterable[tuple[int, Sequence[FactorClass]]], wanted: Set[FactorClass]) -> tuple[SplitPoint, ...]:
    return tuple(
        SplitPoint(index, tuple(leaf.size for leaf in leaves), position)
        for index, leaves in dims
        for position, leaf in enumerate(leaves)
        if leaf in wanted
    )


def _split(dims: Sequence[Dim], axes: Sequence[Axis], picks: Sequence[SplitPoint | None]) -> tuple[Dim, ...] | None:
    """`dims` with each axis at its pick, or None if some dim cannot be split there."""
    finer = list(dims)
    for axis, place in zip(axes, picks, strict=True):
        if place is not None:
            dim = algebra.subdivide(finer[place.dim], place.leaf_sizes, place.leaf, (axis,))
            if dim is None:
                return None
            finer[place.dim] = dim
    return tuple(finer)
