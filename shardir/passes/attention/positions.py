"""Integer tensors that are linear in their own indices, as `arange(n)[:, None] - window` is."""

from typing import NamedTuple

from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Size

QUERY, KEY = -2, -1
"""The dims of the scores. Dims count from the end here, so broadcasting leaves them as they are."""

_WIDE_INTEGERS = ("i32", "i64")


class Linear(NamedTuple):
    """The element at some index is `constant` plus `slopes[dim] * index[dim]` for each dim."""

    slopes: dict[int, Size]
    constant: Size = 0

    def plus(self, other: "Linear", scale: Size = 1) -> "Linear":
        dims = {*self.slopes, *other.slopes}
        slopes = {dim: self.slopes.get(dim, 0) + scale * other.slopes.get(dim, 0) for dim in dims}
        return Linear(
            {dim: slope for dim, slope in slopes.items() if slope != 0}, self.constant + scale * other.constant
        )


def linear_form(value: SSAValue | Size | float) -> Linear | None:
    if not isinstance(value, SSAValue):
        return Linear({}, value) if isinstance(value, Size) else None
    op, (shape, dtype, _) = value.owner, tensor_of(value)
    if not isinstance(op, AtenOp) or dtype not in _WIDE_INTEGERS:
        return None
    if op.name == "aten.arange":
        start, step = op.arg("start", 0), op.arg("step", 1)
        return (
            Linear({-1: step} if shape != (1,) else {}, start)
            if isinstance(start, Size) and isinstance(step, Size)
            else None
        )
    if op.name == "aten.full":
        return linear_form(op.arg("fill_value"))
    if op.name in ("aten.add", "aten.sub"):
        left, right, alpha = *map(linear_form, sides_of(op)), op.arg("alpha", 1)
        if left is None or right is None or not isinstance(alpha, Size):
            return None
        return left.plus(right, alpha if op.name == "aten.add" else -alpha)
    if op.name not in ("aten.expand", "aten.to", "aten.view") or (inner := linear_form(op.operands[0])) is None:
        return None
    source = tensor_of(op.operands[0]).shape
    moved = _moved_dims(source, shape) if op.name == "aten.view" else {dim: dim for dim in _long_dims(source)}
    if moved is None:
        return None
    return Linear({moved[dim]: slope for dim, slope in inner.slopes.items() if dim in moved}, inner.constant)


def sides_of(op: AtenOp) -> tuple[SSAValue, SSAValue | Size | float]:
    """The two arguments of a binary op. The second may be a number."""
    return op.operands[0], op.operands[1] if len(op.operands) > 1 else op.arg("other")


def _moved_dims(source: Shape, target: Shape) -> dict[int, int] | None:
    """Where a view puts each dim whose size is not 1. None if it does more than add and drop dims of size 1."""
    before, after = _long_dims(source), _long_dims(target)
    if [source[dim] for dim in before] != [target[dim] for dim in after]:
        return None
    return dict(zip(before, after, strict=True))


def _long_dims(shape: Shape) -> list[int]:
    return [dim for dim in range(-len(shape), 0) if shape[dim] != 1]
