"""Splitting a sequence over `cp` again after a slice, such as `hidden[:, :-1]`, has had to gather it."""

from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.sizes import estimate
from shardir.passes.sharding.views import is_relabeling


def split_again(sliced: SSAValue, before: Layout, after: Layout) -> None:
    """Adds the reshard, which sends nothing, if a product reads the slice. Otherwise every rank would compute it whole.

    `before` is the layout of the slice's operand, and `after` that of its result.
    """
    for index, (old, new) in enumerate(zip(before.dims, after.dims, strict=True)):
        axes = tuple(axis for axis in algebra.axes_of(old) if axis.has_role(AxisRole.CONTEXT))
        is_gathered = axes and not algebra.axes_of(new) and set(axes) <= set(after.replica_axes)
        if is_gathered and 2 * estimate(after.shape[index]) > estimate(before.shape[index]) and _feeds_product(sliced):
            dims = (*after.dims[:index], (Factor(after.shape[index], axes),), *after.dims[index + 1 :])
            split = Builder.after(sliced).reshard(sliced, after.with_dims(dims))
            sliced.replace_uses_with_if(split, lambda use, reshard=split.owner: use.operation is not reshard)
            return


def _feeds_product(value: SSAValue) -> bool:
    users = (op for use in value.uses if isinstance(op := use.operation, AtenOp))
    return any(_feeds_product(op.results[0]) if is_relabeling(op) else op.name == "aten.mm" for op in users)
