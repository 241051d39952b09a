"""Splitting a sequence over `cp` again after a slice, such as `hidden[:, :-1]`, has gathered it.

Without that, every rank would compute the head that follows for the whole sequence.
"""

from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.sizes import estimate
from shardir.passes.sharding.retyping import reshard_for_users
from shardir.passes.sharding.views import is_relabeling


def split_again(sliced: SSAValue, before: Layout, after: Layout) -> None:
    """Reshards the result of a slice back to `cp`, if a product reads it. That sends nothing.

    `before` is the layout of the slice's operand, and `after` that of its result.
    """
    for index, (old, new) in enumerate(zip(before.dims, after.dims, strict=True)):
        axes = tuple(axis for axis in algebra.axes_of(old) if axis.has_role(AxisRole.CONTEXT))
        is_gathered = axes and not algebra.axes_of(new) and set(axes) <= set(after.replica_axes)
        if not is_gathered:
            continue
        keeps_most = 2 * estimate(after.shape[index]) > estimate(before.shape[index])
        if keeps_most and _feeds_product(sliced):
            reshard_for_users(sliced, after.with_dim(index, (Factor(after.shape[index], axes),)))
            return


def _feeds_product(value: SSAValue) -> bool:
    """Returns whether a product of matrices reads `value`, directly or after reshapes."""
    users = (use.operation for use in value.uses if isinstance(use.operation, AtenOp))
    return any(
        _feeds_product(op.results[0]) if is_relabeling(op) else op.name == "aten.mm" for op in users
    )
