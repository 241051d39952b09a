"""Finding the collectives that lead from any layout to any other.

Data shrinks first (slices, reduce-scatters), is reduced while it is small, moves once, and grows
last. Nothing here visits ranks, so a plan takes equally long to find on any mesh.
"""

from collections.abc import Collection, Iterable, Iterator

from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis
from shardir.passes.resharding.collectives import Collective
from shardir.support.caches import shape_cache

_MOVES = (ops.SliceOp, ops.SendOp, ops.AllGatherOp, ops.BroadcastOp, ops.AllToAllOp)
"""The collectives that reduce nothing, in the order in which they are tried."""


@shape_cache
def plan(source: Layout, target: Layout) -> tuple[Collective, ...]:
    """Returns the collectives that take a tensor from `source` to `target`, in order."""
    if source == target:
        return ()
    if source.contains(target):
        return (Collective(ops.SliceOp, source, target),)

    def total_traffic(first: Collective) -> int:
        return first.traffic + traffic(first.target, target)

    first = min(_first_collectives(source, target), key=total_traffic)
    return (first, *plan(first.target, target))


@shape_cache
def traffic(source: Layout, target: Layout) -> int:
    """Returns the elements that a busy rank sends in the whole reshard."""
    return sum(collective.traffic for collective in plan(source, target))


def _first_collectives(source: Layout, target: Layout) -> Iterator[Collective]:
    """Yields the candidates for the first collective. Each makes progress, so planning ends."""
    stay_partial = target.partial if source.reduction == target.reduction else ()
    to_reduce = [axis for axis in source.partial if axis not in stay_partial]
    sliced = _sliced(source, target)
    if sliced != source:
        yield Collective(ops.SliceOp, source, sliced)
    elif to_reduce:
        yield from _reductions(source, target, to_reduce)
    elif ops.ToPartialOp.allows(source, target):
        yield Collective(ops.ToPartialOp, source, target)
    else:
        yield _move(source, _before_partial(source, target))


def _sliced(source: Layout, target: Layout) -> Layout:
    """Returns `source` without the copies of data that `target` has no use for."""
    spare = source.replica_axes
    at = [*source.at, *((axis, index) for axis, index in target.at if axis in spare)]
    dims = _narrowed(source, target, spare)
    return Layout.of(source.mesh, dims, source.partial, source.reduction, at)


def _narrowed(source: Layout, target: Layout, axes: Collection[Axis]) -> list[Dim]:
    """Returns the dims of `source`, also split by those of `axes` that can cut as in `target`."""
    dims = list(source.dims)
    for index, goal in enumerate(target.dims):
        for axis in algebra.axes_of(goal):
            if axis in axes:
                finer = _keeping(goal, [*algebra.axes_of(dims[index]), axis])
                if algebra.contains(dims[index], finer) and algebra.contains(finer, goal):
                    dims[index] = finer
    return dims


def _reductions(source: Layout, target: Layout, axes: list[Axis]) -> Iterator[Collective]:
    """Yields the candidates for reducing over `axes`, or over some of them."""
    dims = _narrowed(source, target, axes)
    if dims != list(source.dims):
        yield _reduce_scatter(source, dims)
        return
    still_partial = (axis for axis in source.partial if axis not in axes)
    yield Collective(ops.AllReduceOp, source, source.with_partial(still_partial))
    # An axis that cannot take its place yet may still shrink the data elsewhere, and move later.
    misplaced = [axis for axis in axes if axis in target.split_axes]
    if misplaced and source.largest_shard:
        detour = _reduce_scatter(source, _subdivided(source, misplaced))
        if detour.kind.allows(detour.source, detour.target):
            yield detour


def _reduce_scatter(source: Layout, dims: list[Dim]) -> Collective:
    """Returns the reduce-scatter over those partial axes of `source` that split `dims`."""
    placed = [axis for dim in dims for axis in algebra.axes_of(dim)]
    still_partial = (axis for axis in source.partial if axis not in placed)
    target = Layout.of(source.mesh, dims, still_partial, source.reduction, source.at)
    return Collective(ops.ReduceScatterOp, source, target)


def _subdivided(layout: Layout, axes: list[Axis]) -> list[Dim]:
    """Returns the dims of `layout`, with `axes` in the factor that leaves the smallest shards."""
    options = [
        [*layout.dims[:index], finer, *layout.dims[index + 1 :]]
        for index, dim in enumerate(layout.dims)
        for finer in algebra.subdivisions(dim, tuple(axes))
    ]
    return min(options, key=lambda dims: Layout.of(layout.mesh, dims).largest_shard)


def _before_partial(source: Layout, target: Layout) -> Layout:
    """Returns the layout from which `target` needs no communication.

    An axis that is partial only in `target` keeps its split where it can, since a shard that is
    padded with the reduction's neutral value is a partial value too.
    """
    added = set(target.partial) - set(source.partial)
    dims = list(target.dims)
    for index, dim in enumerate(source.dims):
        finer = _keeping(dim, [*added, *algebra.axes_of(dims[index])])
        if not added.isdisjoint(algebra.axes_of(finer)) and algebra.contains(dims[index], finer):
            dims[index] = finer
    at = [*target.at, *((axis, index) for axis, index in source.at if axis in added)]
    return Layout.of(source.mesh, dims, source.partial, source.reduction, at)


def _move(source: Layout, target: Layout) -> Collective:
    """Returns the first collective between two layouts that are partial on the same axes."""
    for kind in _MOVES:
        if kind.allows(source, target):
            return Collective(kind, source, target)
    # Neither slice contains the other: collect the data where they meet, and spread it from there.
    between = target.without(axis for axis, _ in source.at).on({*source.at, *target.at})
    return _move(source, between.with_partial(source.partial, source.reduction))


def _keeping(dim: Dim, axes: Iterable[Axis]) -> Dim:
    """Returns `dim`, split only by those of its axes that are among `axes`."""
    return algebra.without(dim, frozenset(algebra.axes_of(dim)).difference(axes))
