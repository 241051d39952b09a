"""Which changes of layout each collective can make, and along which axes it then moves data.

These are pure functions of a `source` and a `target` layout. The ops are in `collectives.py`.
"""

from collections.abc import Iterable

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import Axis
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.layout import Layout
from shardir.support.caches import shape_cache


def is_slice(source: Layout, target: Layout) -> bool:
    return source.contains(target)


def is_to_partial(source: Layout, target: Layout) -> bool:
    added = set(target.partial) - set(source.partial)
    if not added:
        return False
    without_added = target.with_partial(set(target.partial) - added)
    gathered = _placing_axes(source) - _placing_axes(target)
    return without_added.contains(source) and gathered <= added


def is_all_reduce(source: Layout, target: Layout) -> bool:
    return _reduces(source, target) and source.dims == target.dims


def is_reduce_scatter(source: Layout, target: Layout) -> bool:
    if not _reduces(source, target) or not all(map(algebra.contains, source.dims, target.dims)):
        return False
    scattered = _placing_axes(target) - _placing_axes(source)
    return scattered == set(source.partial) - set(target.partial)


def is_all_gather(source: Layout, target: Layout) -> bool:
    return source != target and source.at == target.at and target.contains(source)


def is_broadcast(source: Layout, target: Layout) -> bool:
    return (
        set(target.at) < set(source.at)
        and source.dims == target.dims
        and _equally_partial(source, target)
    )


def is_all_to_all(source: Layout, target: Layout) -> bool:
    nested = set(source.at) <= set(target.at) or set(target.at) <= set(source.at)
    return nested and _equally_partial(source, target) and not source.contains(target)


def is_message(source: Layout, target: Layout) -> bool:
    return are_apart(source, target) and _equally_partial(source, target)


def are_apart(source: Layout, target: Layout) -> bool:
    """Returns whether no rank is in both slices of the mesh."""
    return any(dict(target.at).get(axis, index) != index for axis, index in source.at)


def reduced_axes(source: Layout, target: Layout) -> Axes:
    """Returns the axes along which `source` is partial and `target` is not."""
    return _in_mesh_order(source, set(source.partial) - set(target.partial))


def gathered_axes(source: Layout, target: Layout) -> Axes:
    """Returns the axes that place the elements of `source`, and not those of `target`."""
    return _in_mesh_order(source, _placing_axes(source) - _placing_axes(target))


@shape_cache
def crossed_axes(source: Layout, target: Layout) -> Axes:
    """Returns the axes along which some rank must look to find its part of `target` in `source`."""
    unchanged = {axis for axis, _ in set(source.at) & set(target.at)}
    unchanged.update(*map(_unchanged_axes, source.dims, target.dims))
    return _in_mesh_order(source, _placing_axes(source) - unchanged)


def _unchanged_axes(source: Dim, target: Dim) -> set[Axis]:
    """Returns the axes that cut both dims at the same places."""
    every = frozenset(algebra.axes_of(source) + algebra.axes_of(target))
    shared = [axis for axis in algebra.axes_of(source) if axis in algebra.axes_of(target)]
    singles = [[axis] for axis in shared]
    prefixes = [shared[:count] for count in range(2, len(shared) + 1)]
    unchanged = set(shared) if source == target else set[Axis]()
    # Axes are unchanged if both dims only subdivide the split that those axes make alone.
    for kept in singles + prefixes:
        outer = algebra.without(source, every.difference(kept))
        if algebra.contains(outer, source) and algebra.contains(outer, target):
            unchanged.update(kept)
    return unchanged


def _placing_axes(layout: Layout) -> set[Axis]:
    """Returns the axes whose coordinates decide which elements a rank holds."""
    return {*layout.split_axes, *(axis for axis, _ in layout.at)}


def _equally_partial(source: Layout, target: Layout) -> bool:
    return source.partial == target.partial and source.reduction == target.reduction


def _reduces(source: Layout, target: Layout) -> bool:
    """Returns whether `target` has fewer partial axes than `source`, on the same slice."""
    keeps_reduction = not target.partial or source.reduction == target.reduction
    return keeps_reduction and set(target.partial) < set(source.partial) and source.at == target.at


def _in_mesh_order(layout: Layout, axes: Iterable[Axis]) -> Axes:
    return tuple(sorted(axes, key=layout.mesh.axes.index))
