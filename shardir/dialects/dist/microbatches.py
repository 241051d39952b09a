"""Layouts that have the microbatch axis, and what they become for all microbatches together."""

import math

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.sizes import divides


def has_microbatch_axis(dim: Dim) -> bool:
    return any(axis.is_microbatch for axis in algebra.axes_of(dim))


def is_split_by_microbatch(layout: Layout) -> bool:
    return any(axis.is_microbatch for axis in layout.split_axes)


def is_accumulated(layout: Layout) -> bool:
    """Whether each microbatch holds one term of the value, as it does of a weight's gradient."""
    return any(axis.is_microbatch for axis in layout.partial)


def varies_by_microbatch(layout: Layout) -> bool:
    return is_split_by_microbatch(layout) or is_accumulated(layout)


def joinable(dim: Dim) -> Dim:
    """`dim` without the axes that cut a microbatch's uneven part further, so that the parts lie back to back."""
    for size, axes in dim:
        position = next((index for index, axis in enumerate(axes) if axis.is_microbatch), len(axes))
        nested = axes[position + 1 :]
        if nested and not divides(math.prod(axis.size for axis in axes), size):
            return algebra.without(dim, frozenset(nested))
    return dim


def without_microbatch_axis(dim: Dim) -> Dim:
    found = frozenset(axis for axis in algebra.axes_of(dim) if axis.is_microbatch)
    return algebra.without(joinable(dim), found) if found else dim


def across_microbatches(layout: Layout) -> Layout:
    """The layout of all microbatches together: their parts joined, or their terms accumulated."""
    joined = layout.with_dims(map(without_microbatch_axis, layout.dims))
    return joined.with_partial(axis for axis in layout.partial if not axis.is_microbatch)
