"""The two ops that ring attention needs besides local ones.

`dist.resize` pads the shards to one size, and `dist.shift` passes them on around the ring.
"""

from typing import ClassVar

from xdsl.irdl import attr_def, operand_def, result_def, var_operand_def, var_result_def

from shardir.dialects.base import declared_op
from shardir.dialects.constraints import integer
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim, Factor
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import TENSOR, tensor_of
from shardir.dialects.sizes import Size, chunk
from shardir.support.errors import ShardirError


def padded_length(length: Size, parts: int) -> Size:
    """Returns the least length that makes every part as long as the first."""
    return parts * chunk(length, parts, 0)


class _AlongDim(ExchangeOp):
    """An exchange that works along the dim that its attribute `dim` names."""

    dim_attr = attr_def(integer("dim"), attr_name="dim")

    def dim_in(self, layout: Layout) -> Dim:
        if not 0 <= self.arg("dim") < len(layout.dims):
            raise ShardirError(f"'dim' must be a dim of {layout}")
        return layout.dims[self.arg("dim")]


@declared_op
class ShiftOp(_AlongDim):
    """Passes shards around a ring, so that each rank gets those of the rank `by` before it.

        %k1, %v1 = dist.shift(%k, %v) {dim = 2, by = 1}

    The ranks form the ring along the one axis that splits `dim`, and it must split that evenly.
    """

    name = "dist.shift"

    inputs = var_operand_def(TENSOR)
    outputs = var_result_def(TENSOR)
    by_attr = attr_def(integer("by"), attr_name="by")

    REACHES_ALL: ClassVar[bool] = False

    @property
    def axes(self) -> Axes:
        return algebra.axes_of(self.dim_in(self.global_layouts[0]))

    @property
    def sent_bytes(self) -> int:
        return sum(tensor_of(type_).bytes for type_ in self.global_types[: len(self.operands)])

    def operand_layouts(self) -> tuple[Layout, ...]:
        return tuple(self.global_layouts[len(self.operands) :])

    def check(self) -> None:
        tensors = [tensor_of(type_) for type_ in self.global_types]
        count = len(self.operands)
        has_one_dtype = len({tensor.dtype for tensor in tensors}) == 1
        if not count or tensors[:count] != tensors[count:] or not has_one_dtype:
            raise ShardirError("expected operands of one dtype, and results of the same types")
        super().check()
        for dim in map(self.dim_in, self.global_layouts):
            is_even = all(
                size == padded_length(size, axis.size) for size, axes in dim for axis in axes
            )
            if len(self.axes) != 1 or algebra.axes_of(dim) != self.axes or not is_even:
                raise ShardirError(
                    "one axis must split 'dim' evenly, in every operand; use dist.resize first"
                )


@declared_op
class ResizeOp(_AlongDim):
    """Pads a split dim with zeros until its shards are of one size, or undoes that.

        %y = dist.resize(%x) {dim = 2}

    Only the last shards are short, so no element changes its rank.
    """

    name = "dist.resize"

    input = operand_def(TENSOR)
    result = result_def(TENSOR)

    @property
    def axes(self) -> Axes:
        return ()

    @property
    def sent_bytes(self) -> int:
        return 0

    def operand_layouts(self) -> tuple[Layout, ...]:
        source, target = self.global_layouts
        return (in_blocks(target, self.arg("dim"), source.shape[self.arg("dim")]),)

    def check(self) -> None:
        super().check()
        source, target = self.global_layouts
        dtypes = {tensor_of(type_).dtype for type_ in self.global_types}
        before = algebra.size_of(self.dim_in(source))
        after = algebra.size_of(self.dim_in(target))
        axes = algebra.axes_of(self.dim_in(target))
        is_in_blocks = len(axes) == 1 and target == in_blocks(target, self.arg("dim"), after)
        if not is_in_blocks or len(dtypes) > 1 or (source,) != self.operand_layouts():
            raise ShardirError(
                "one axis must split 'dim' into blocks, and only that dim's length may change"
            )
        ranks = axes[0].size
        if padded_length(before, ranks) != after and padded_length(after, ranks) != before:
            raise ShardirError(f"one length must be the other, rounded up to a multiple of {ranks}")


def in_blocks(layout: Layout, index: int, length: Size) -> Layout:
    """Returns `layout` with one dim of a new length, which its axes cut into consecutive blocks."""
    return layout.with_dim(index, (Factor(length, algebra.axes_of(layout.dims[index])),))
