"""Small operations on splits and layouts, which several of the files here need."""

import math
from collections.abc import Iterable

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis, Mesh
from shardir.dialects.sizes import divides
from shardir.support.caches import shape_cache

Splits = dict[int, Dim]
"""How some of a rule's factors are split."""


def axes_in(splits: Splits) -> set[Axis]:
    return {axis for dim in splits.values() for axis in algebra.axes_of(dim)}


def merge(order: Iterable[Splits], banned: Iterable[Axis] = ()) -> Splits:
    """Combines the splits that several tensors ask for. Where they conflict, the earlier one wins.

    A later split may only subdivide an earlier one, by axes that are neither used nor `banned`.
    """
    merged: Splits = {}
    banned = frozenset(banned)
    for splits in order:
        for factor, dim in splits.items():
            of_others = {other: split for other, split in merged.items() if other != factor}
            finer = algebra.without(dim, banned | axes_in(of_others))
            if not algebra.axes_of(finer):
                continue
            if factor not in merged or algebra.contains(merged[factor], finer):
                merged[factor] = finer
    return merged


@shape_cache
def meet(layouts: frozenset[Layout]) -> Layout:
    """Returns the finest layout from which each of `layouts` is a local slice.

    The meet of `[dp, tp]` and `[dp, _]` is `[dp, _]`.
    """
    ordered = sorted(layouts, key=repr)  # so that the result does not depend on hash order
    dims = zip(*(layout.dims for layout in ordered), strict=True)
    return Layout.of(ordered[0].mesh, [_meet_of_dims(*versions) for versions in dims])


def _meet_of_dims(first: Dim, *others: Dim) -> Dim:
    axes = frozenset(algebra.axes_of(first))
    common = axes.intersection(*map(algebra.axes_of, others))
    coarse = algebra.without(first, axes - common)
    # A common axis may still cut at different places. Drop the innermost ones until none does.
    while not all(algebra.contains(coarse, finer) for finer in (first, *others)):
        coarse = algebra.without(coarse, frozenset(algebra.axes_of(coarse)[-1:]))
    return coarse


def scattered(layout: Layout) -> Layout:
    """Returns a partial layout reduced, with each pending axis in the first dim that it divides."""
    dims = list(layout.dims)
    for axis in layout.partial:
        for index, dim in enumerate(dims):
            ranks = math.prod(each.size for each in (*dim[-1].axes, axis))
            if divides(ranks, dim[-1].size):
                dims[index] = algebra.subdivisions(dim, (axis,))[-1]
                break
    return layout.with_partial(()).with_dims(dims)


def split_axis(mesh: Mesh, whole: Axis, major_size: int) -> tuple[Mesh, Axes]:
    """Returns the mesh with one axis in two parts, and the parts.

    With a `major_size` of 2, `tp = 8` becomes `tp.0 = 2, tp.1 = 4`.
    """
    parts = Axis(f"{whole.name}.0", major_size), Axis(f"{whole.name}.1", whole.size // major_size)
    axes = (part for axis in mesh.axes for part in (parts if axis == whole else [axis]))
    return mesh.with_axes(axes), parts
