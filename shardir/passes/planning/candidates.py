"""The layouts that the planner considers for each parameter, and the assignments for each op.

Reshapes divide a dim into factors, such as heads and head size, and `FactorClasses` calls the
finest ones leaves. Each free axis either splits a leaf that some parameter has, or splits nothing.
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
    """A leaf that an axis may split, described by sizes so that repeated layers compare equal."""

    dim: int
    """A tensor's dim, or a rule's factor."""
    leaf_sizes: tuple[int, ...]
    leaf: int
    """Its position in `leaf_sizes`."""


def splittable(leaves: Sequence[FactorClass]) -> list[FactorClass]:
    """Returns the leaves of a parameter's dim that are worth trying to split.

    If none is, that is the first all the same, since any split saves memory.
    """
    cheap = [leaf for leaf in leaves if leaf.batched or not (leaf.whole or leaf.contracted)]
    return cheap or list(leaves[:1])


def layouts_for(
    base: Layout, leaves: Sequence[Sequence[FactorClass]], axes: Iterable[Axis]
) -> list[Layout]:
    """Returns `base` with each of `axes` left out or put on a leaf. `leaves` has each dim's."""
    wanted = {leaf for dim in leaves for leaf in splittable(dim)}
    points = _split_points(enumerate(leaves), wanted)
    free = [axis for axis in axes if axis in base.replica_axes]
    all_picks = itertools.product([None, *points], repeat=len(free))
    splits = (_split(base.dims, free, picks) for picks in all_picks)
    return list(dict.fromkeys(base.with_dims(dims) for dims in splits if dims is not None))


def ways_to_run(
    base: Assignment,
    factors: Sequence[FactorClass],
    wanted: Set[FactorClass],
    axes: Axes,
    pending: frozenset[str],
) -> tuple[Assignment, ...]:
    """Returns `base` with each of `axes` left out, or put on a `wanted` leaf of the `factors`.

    An axis that is `pending` may also pass through as a partial sum.
    """
    free_factors = (
        (index, factor.leaves())
        for index, factor in enumerate(factors)
        if index not in base.rule.whole
    )
    return _ways(base, _split_points(free_factors, wanted), axes, pending)


@cache
def _ways(
    base: Assignment, points: tuple[SplitPoint, ...], axes: Axes, pending: frozenset[str]
) -> tuple[Assignment, ...]:
    layouts = (*base.operands, *base.results)
    free = [axis for axis in axes if all(axis in layout.replica_axes for layout in layouts)]
    # For each axis: nothing, a leaf to split, or a group of operands that are partial on it.
    choices = [
        [None, *points, *(base.rule.linear if axis.name in pending else ())] for axis in free
    ]
    ways: list[Assignment] = []
    for picks in itertools.product(*choices):
        picked_points = [pick if isinstance(pick, SplitPoint) else None for pick in picks]
        splits = _split(base.splits, free, picked_points)
        if splits is not None:
            by_axis = zip(free, picks, strict=True)
            carried = tuple((axis, pick) for axis, pick in by_axis if isinstance(pick, frozenset))
            ways.append(replace(base, splits=splits, carried=base.carried + carried))
    return tuple(dict.fromkeys(ways))


def _split_points(
    dims: Iterable[tuple[int, Sequence[FactorClass]]], wanted: Set[FactorClass]
) -> tuple[SplitPoint, ...]:
    return tuple(
        SplitPoint(index, tuple(leaf.size for leaf in leaves), position)
        for index, leaves in dims
        for position, leaf in enumerate(leaves)
        if leaf in wanted
    )


def _split(
    dims: Sequence[Dim], axes: Sequence[Axis], points: Sequence[SplitPoint | None]
) -> tuple[Dim, ...] | None:
    """Returns `dims` with each axis at its point, or None if some dim cannot be split there."""
    finer = list(dims)
    for axis, point in zip(axes, points, strict=True):
        if point is not None:
            dim = algebra.subdivide(finer[point.dim], point.leaf_sizes, point.leaf, (axis,))
            if dim is None:
                return None
            finer[point.dim] = dim
    return tuple(finer)
