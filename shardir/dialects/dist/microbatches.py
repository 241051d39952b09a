"""Helpers for layouts that have the microbatch axis `mb`.

A value that is split over `mb` has a part in each microbatch, and one that is partial over it has a
term in each. `across_microbatches` gives the layout of the value that they make together.
"""

import math

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.sizes import divides


def has_microbatch_axis(dim: Dim) -> bool:
    """Returns whether the microbatches split a dim."""
    return any(axis.is_microbatch for axis in algebra.axes_of(dim))


def is_split_by_microbatch(layout: Layout) -> bool:
    """Returns whether the microbatches split any dim of a layout."""
    return any(axis.is_microbatch for axis in layout.split_axes)


def is_accumulated(layout: Layout) -> bool:
    """Returns whether each microbatch holds one term of the value, as it does of a weight's
    gradient.
    """
    return any(axis.is_microbatch for axis in layout.partial)


def varies_by_microbatch(layout: Layout) -> bool:
    """Returns whether each microbatch has its own slice of a value, or its own term of it."""
    return is_split_by_microbatch(layout) or is_accumulated(layout)


def joinable(dim: Dim) -> Dim:
    """Returns `dim` in a form in which the microbatches' parts lie back to back.

    That gathers the axes that cut a microbatch's uneven part further.
    """
    for size, axes in dim:
        position = next((index for index, axis in enumerate(axes) if axis.is_microbatch), len(axes))
        nested = axes[position + 1 :]
        if nested and not divides(math.prod(axis.size for axis in axes), size):
            return algebra.without(dim, frozenset(nested))
    return dim


def without_microbatch_axis(dim: Dim) -> Dim:
    """Returns a dim as it is once all microbatches' parts are joined."""
    found = frozenset(axis for axis in algebra.axes_of(dim) if axis.is_microbatch)
    return algebra.without(joinable(dim), found) if found else dim


def across_microbatches(layout: Layout) -> Layout:
    """Returns the layout of all microbatches together: their parts joined, or their terms
    accumulated.
    """
    joined = layout.with_dims(map(without_microbatch_axis, layout.dims))
    return joined.with_partial(axis for axis in layout.partial if not axis.is_microbatch)
