"""Sequence parallelism: where a tensor-parallel region's partial result is scattered."""

from xdsl.ir import SSAValue

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.layout import Layout
from shardir.passes.sharding.classes import FactorClasses
from shardir.passes.sharding.sweeps import ReducedLayout


def all_reduce(value: SSAValue, layout: Layout) -> Layout:
    return layout.with_partial(())


def scatter_by_sequence(classes: FactorClasses) -> ReducedLayout:
    """Reduce-scatters a sum over `tp` along the sequence, and all-reduces any other partial value.

    The sequence is the factor after the batch, in any dim of an activation but its last.
    """
    batch = {leaf for dim in classes.batch for leaf in dim.leaves()}

    def reduce_to(value: SSAValue, layout: Layout) -> Layout:
        reduced = layout.with_partial(())
        axes = tuple(axis for axis in layout.partial if axis.has_role(AxisRole.TENSOR))
        if not axes or layout.reduction != "sum" or layout.shape[-1:] in ((), (0,), (1,)):
            return reduced
        if len(axes) < len(layout.partial) or len(axes) < len(layout.mesh.axes_for(AxisRole.TENSOR)):
            return reduced
        for index, leaves in enumerate(classes.leaves(value)[:-1]):
            sizes = tuple(leaf.size for leaf in leaves)
            for position, leaf in enumerate(leaves):
                if leaf not in batch and (dim := algebra.subdivide(layout.dims[index], sizes, position, axes)):
                    return reduced.with_dims((*layout.dims[:index], dim, *layout.dims[index + 1 :]))
        return reduced

    return reduce_to
