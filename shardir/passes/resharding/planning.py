"""The collectives from any layout to any other.

Data shrinks first (slices, reduce-scatters), is reduced while it is small, moves once, and grows last.
Nothing here visits ranks, so planning costs the same on any mesh.
"""

from collections.abc import Collection, Iterator

from shardir.caches import shape_cache
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis
from shardir.passes.resharding.collectives import Collective


@shape_cache
def plan(source: Layout, target: Layout) -> tuple[Collective, ...]:
    if source == target:
        return ()
    if source.contains(target):
        return (Collective(ops.SliceOp, source, target),)
    first = min(_first_collectives(source, target), key=lambda each: each.traffic + traffic(each.target, target))
    return (first, *plan(first.target, target))


@shape_cache
def traffic(source: Layout, target: Layout) -> int:
    """The elements that a busy rank sends in the whole reshard."""
    return sum(collective.traffic for collective in plan(source, target))


def _first_collectives(source: Layout, target: Layout) -> Iterator[Collective]:
    """The candidates for the first collective. Each makes progress, so planning ends."""
    kept = [axis for axis in source.partial if axis in target.partial and source.reduction == target.reduction]
    reduced = [axis for axis in source.partial if axis not in kept]
    if (sliced := _sliced(source, target)) != source:
        yield Collective(ops.SliceOp, source, sliced)
    elif reduced:
        yield from _reductions(source, target, reduced)
    elif ops.ToPartialOp.allows(source, target):
        yield Collective(ops.ToPartialOp, source, target)
    else:
        yield _move(source, _before_partial(source, target))


def _sliced(source: Layout, target: Layout) -> Layout:
    """`source`, less the copies of data that `target` has no use for."""
    spare = source.replica_axes
    at = [*source.at, *((axis, index) for axis, index in target.at if axis in spare)]
    return Layout.of(source.mesh, _narrowed(source, target, spare), source.partial, source.reduction, at)


def _narrowed(source: Layout, target: Layout, axes: Collection[Axis]) -> list[Dim]:
    """The dims of `source`, also split by those of `axes` that can already take their places in `target`."""
    dims = list(source.dims)
    for i, goal in enumerate(target.dims):
        for axis in algebra.axes_of(goal):
            if axis in axes:
                finer = algebra.without(goal, frozenset(algebra.axes_of(goal)) - {*algebra.axes_of(dims[i]), axis})
                if algebra.contains(dims[i], finer) and algebra.contains(finer, goal):
                    dims[i] = finer
    return dims


def _reductions(source: Layout, target: Layout, reduced: list[Axis]) -> Iterator[Collective]:
    def scatter(dims: list[Dim]) -> Collective:
        placed = [axis for dim in dims for axis in algebra.axes_of(dim)]
        pending = (axis for axis in source.partial if axis not in placed)
        return Collective(
            ops.ReduceScatterOp, source, Layout.of(source.mesh, dims, pending, source.reduction, source.at)
        )

    if (dims := _narrowed(source, target, reduced)) != list(source.dims):
        yield scatter(dims)
        return
    yield Collective(
        ops.AllReduceOp, source, source.with_partial(axis for axis in source.partial if axis not in reduced)
    )
    # An axis that cannot take its place yet may still shrink the data elsewhere, and move afterwards.
    if (misplaced := [axis for axis in reduced if axis in target.split_axes]) and source.largest_shard:
        collective = scatter(_subdivided(source, misplaced))
        if collective.kind.allows(collective.source, collective.target):
            yield collective


def _subdivided(layout: Layout, axes: list[Axis]) -> list[Dim]:
    """The dims of `layout`, with `axes` nested in the factor that leaves the smallest shards."""
    options = [
        [*layout.dims[:i], finer, *layout.dims[i + 1 :]]
        for i, dim in enumerate(layout.dims)
        for finer in algebra.subdivisions(dim, tuple(axes))
    ]
    return min(options, key=lambda dims: Layout.of(layout.mesh, dims).largest_shard)


def _before_partial(source: Layout, target: Layout) -> Layout:
    """The layout from which `target` needs no communication. Axes that will be partial stay put, where they can."""
    added = set(target.partial) - set(source.partial)
    dims = list(target.dims)
    for i, dim in enumerate(source.dims):
        finer = algebra.without(dim, frozenset(algebra.axes_of(dim)) - added - set(algebra.axes_of(dims[i])))
        if not added.isdisjoint(algebra.axes_of(finer)) and algebra.contains(dims[i], finer):
            dims[i] = finer
    at = [*target.at, *((axis, index) for axis, index in source.at if axis in added)]
    return Layout.of(source.mesh, dims, source.partial, source.reduction, at)


def _move(source: Layout, target: Layout) -> Collective:
    """The first collective between layouts of one partial status."""
    for kind in (ops.SliceOp, ops.SendOp, ops.AllGatherOp, ops.BroadcastOp, ops.AllToAllOp):
        if kind.allows(source, target):
            return Collective(kind, source, target)
    # Neither slice contains the other: collect the data where they meet, and spread it from there.
    between = target.without(axis for axis, _ in source.at).on({*source.at, *target.at})
    return _move(source, between.with_partial(source.partial, source.reduction))
