"""Layouts with open dims, such as `[?, tp]`, which fix some dims and leave the others free."""

from __future__ import annotations

from typing import NamedTuple

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.microbatches import has_microbatch_axis


class OpenLayout(NamedTuple):
    """A set of layouts: those that split every dim but the `open` ones as `base` does.

    The microbatch axis is never written, so the description holds within each microbatch.
    """

    base: Layout
    """The least split member, in which the open dims are whole."""
    open: frozenset[int]

    def nearest(self, layout: Layout) -> Layout:
        """Returns the member that keeps the most of `layout`. It is never partial.

        For `[?, tp]`, both `[dp, _]` and `[dp*tp, _]` give `[dp, tp]`.
        """
        base = self.base.seen_on(layout.mesh)
        taken = frozenset(base.split_axes)
        dims = [
            algebra.without(own, taken) if index in self.open else _in_microbatches(fixed, own)
            for index, (fixed, own) in enumerate(zip(base.dims, layout.dims, strict=True))
        ]
        at = [(axis, index) for axis, index in layout.at if axis not in taken]
        return Layout.of(layout.mesh, dims, at=at)

    def admits(self, layout: Layout) -> bool:
        """Returns whether `layout` splits its dims as a member does."""
        return self.nearest(layout).dims == layout.dims

    def on_mesh(self, mesh: Mesh) -> Layout:
        """Returns `base` on a mesh that has since gained an axis, or has had one split."""
        return self.base.seen_on(mesh)

    @property
    def notation(self) -> str:
        dims = enumerate(self.base.dims)
        written = ("?" if index in self.open else algebra.format_dim(dim) for index, dim in dims)
        return f"[{', '.join(written)}]"

    def __repr__(self) -> str:
        return self.notation


def _in_microbatches(fixed: Dim, own: Dim) -> Dim:
    """Returns `fixed`, with the microbatches that `own` has, so that no row changes its own."""
    if not has_microbatch_axis(own) or has_microbatch_axis(fixed):
        return fixed
    wanted = algebra.axes_of(fixed)
    others = (axis for axis in algebra.axes_of(own) if not axis.is_microbatch)
    kept = algebra.without(own, frozenset(others).difference(wanted))
    missing = tuple(axis for axis in wanted if axis not in algebra.axes_of(kept))
    return algebra.subdivisions(kept, missing)[-1] if missing else kept
