"""How `propagate` reduces a partial sum: plainly, or with sequence parallelism."""

from xdsl.ir import SSAValue

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.layout import Layout
from shardir.passes.sharding.classes import FactorClasses
from shardir.passes.sharding.sweeps import ReducedLayout


def all_reduce(value: SSAValue, layout: Layout) -> Layout:
    """The default `ReducedLayout`, in which every rank gets the whole sum."""
    return layout.with_partial(())


def scatter_by_sequence(classes: FactorClasses) -> ReducedLayout:
    """Returns a `ReducedLayout` that reduce-scatters a sum over `tp` along the sequence.

    The sequence is the factor after the batch, in any dim of an activation but its last. Any other
    partial value is all-reduced.
    """
    batch = {leaf for dim in classes.batch for leaf in dim.leaves()}

    def reduce_to(value: SSAValue, layout: Layout) -> Layout:
        reduced = layout.with_partial(())
        if not _ends_tensor_parallel_region(layout):
            return reduced
        for index, leaves in enumerate(classes.leaves(value)[:-1]):
            sizes = tuple(leaf.size for leaf in leaves)
            for position, leaf in enumerate(leaves):
                if leaf in batch:
                    continue
                if dim := algebra.subdivide(layout.dims[index], sizes, position, layout.partial):
                    return reduced.with_dim(index, dim)
        return reduced

    return reduce_to


def _ends_tensor_parallel_region(layout: Layout) -> bool:
    """Returns whether a tensor with features is a sum over all of `tp`, and over nothing else."""
    axes = [axis for axis in layout.partial if axis.has_role(AxisRole.TENSOR)]
    has_features = layout.shape[-1:] not in ((), (0,), (1,))
    if not axes or layout.reduction != "sum" or not has_features:
        return False
    return len(axes) == len(layout.partial) >= len(layout.mesh.axes_for(AxisRole.TENSOR))
