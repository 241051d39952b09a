"""The planner's choices, which come from the rules: an axis splits a factor that some parameter has, or none."""

import itertools
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from functools import cache

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis
from shardir.dialects.rules.assignment import Assignment
from shardir.passes.sharding.classes import FactorClass

Place = tuple[int, tuple[int, ...], int]
"""Where an axis may go: a dim or a rule's factor, the sizes of its leaves, and which of those."""


def splittable(leaves: Sequence[FactorClass]) -> list[FactorClass]:
    """The leaves of a parameter's dim that are worth trying. Any dim may be split to save memory."""
    return [leaf for leaf in leaves if leaf.batched or not (leaf.whole or leaf.contracted)] or list(leaves[:1])


def layouts_for(base: Layout, leaves: Sequence[Sequence[FactorClass]], axes: Iterable[Axis]) -> list[Layout]:
    places = _places(enumerate(leaves), {leaf for dim in leaves for leaf in splittable(dim)})
    free = [axis for axis in axes if axis in base.replica_axes]
    splits = (_split(base.dims, free, picks) for picks in itertools.product([None, *places], repeat=len(free)))
    return list(dict.fromkeys(base.with_dims(dims) for dims in splits if dims is not None))


def ways_to_run(
    base: Assignment, factors: Sequence[FactorClass], wanted: Set[FactorClass], axes: Axes, pending: frozenset[str]
) -> tuple[Assignment, ...]:
    """`base`, with each of `axes` left out, put on a `wanted` leaf, or passing through as a partial sum."""
    free = ((index, factor.leaves()) for index, factor in enumerate(factors) if index not in base.rule.whole)
    return _ways(base, _places(free, wanted), axes, pending)


@cache
def _ways(base: Assignment, places: tuple[Place, ...], axes: Axes, pending: frozenset[str]) -> tuple[Assignment, ...]:
    free = [axis for axis in axes if all(axis in layout.replica_axes for layout in (*base.operands, *base.results))]
    choices = [[None, *places, *(base.rule.linear if axis.name in pending else ())] for axis in free]
    ways: list[Assignment] = []
    for picks in itertools.product(*choices):
        carried = tuple((axis, pick) for axis, pick in zip(free, picks, strict=True) if isinstance(pick, frozenset))
        splits = _split(base.splits, free, [pick if isinstance(pick, tuple) else None for pick in picks])
        if splits is not None:
            ways.append(replace(base, splits=splits, carried=base.carried + carried))
    return tuple(dict.fromkeys(ways))


def _places(dims: Iterable[tuple[int, Sequence[FactorClass]]], wanted: Set[FactorClass]) -> tuple[Place, ...]:
    return tuple(
        (index, tuple(leaf.size for leaf in leaves), position)
        for index, leaves in dims
        for position, leaf in enumerate(leaves)
        if leaf in wanted
    )


def _split(dims: Sequence[Dim], axes: Sequence[Axis], picks: Sequence[Place | None]) -> tuple[Dim, ...] | None:
    finer = list(dims)
    for axis, pick in zip(axes, picks, strict=True):
        if pick is not None:
            index, sizes, position = pick
            if (dim := algebra.subdivide(finer[index], sizes, position, (axis,))) is None:
                return None
            finer[index] = dim
    return tuple(finer)
