"""Recognizes integer tensors that are linear in their indices, such as `arange(n)[:, None] - 4`.

A comparison of two of them can be a band of diagonals.
"""

from typing import NamedTuple

from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Size

QUERY = -2
KEY = -1
"""The dims of the scores. Dims count from the end here, so broadcasting leaves them as they are."""

_WIDE_INTEGERS = ("i32", "i64")


class Linear(NamedTuple):
    """A tensor whose elements are `constant`, plus `slopes[dim] * index[dim]` for each dim."""

    slopes: dict[int, Size]
    constant: Size = 0

    def plus(self, other: "Linear", scale: Size = 1) -> "Linear":
        """Returns `self + scale * other`."""
        dims = {*self.slopes, *other.slopes}
        slopes = {dim: self.slopes.get(dim, 0) + scale * other.slopes.get(dim, 0) for dim in dims}
        nonzero = {dim: slope for dim, slope in slopes.items() if slope != 0}
        return Linear(nonzero, self.constant + scale * other.constant)


def linear_form(value: SSAValue | Size | float) -> Linear | None:
    """Returns a tensor or a number as a linear function of the indices, if its ops show it so."""
    if not isinstance(value, SSAValue):
        return Linear({}, value) if isinstance(value, Size) else None
    op = value.owner
    if not isinstance(op, AtenOp) or tensor_of(value).dtype not in _WIDE_INTEGERS:
        return None
    match op.name:
        case "aten.arange":
            return _of_arange(op)
        case "aten.full":
            return linear_form(op.arg("fill_value"))
        case "aten.add" | "aten.sub":
            return _of_sum(op)
        case "aten.expand" | "aten.to" | "aten.view":
            return _of_rearranged(op)
        case _:
            return None


def _of_arange(op: AtenOp) -> Linear | None:
    start = op.arg("start", 0)
    step = op.arg("step", 1)
    if not isinstance(start, Size) or not isinstance(step, Size):
        return None
    broadcasts = tensor_of(op.results[0]).shape == (1,)
    return Linear({} if broadcasts else {-1: step}, start)


def _of_sum(op: AtenOp) -> Linear | None:
    left, right = map(linear_form, sides_of(op))
    alpha = op.arg("alpha", 1)
    if left is None or right is None or not isinstance(alpha, Size):
        return None
    return left.plus(right, alpha if op.name == "aten.add" else -alpha)


def _of_rearranged(op: AtenOp) -> Linear | None:
    """Carries a linear form through a cast, an `expand`, or a view that only moves dims."""
    inner = linear_form(op.operands[0])
    source = tensor_of(op.operands[0]).shape
    if op.name == "aten.view":
        moved = _moved_dims(source, tensor_of(op.results[0]).shape)
    else:
        moved = {dim: dim for dim in _long_dims(source)}
    if inner is None or moved is None:
        return None
    slopes = {moved[dim]: slope for dim, slope in inner.slopes.items() if dim in moved}
    return Linear(slopes, inner.constant)


def sides_of(op: AtenOp) -> tuple[SSAValue, SSAValue | Size | float]:
    """Returns the two arguments of a binary op. The second may be a number."""
    return op.operands[0], op.operands[1] if len(op.operands) > 1 else op.arg("other")


def _moved_dims(source: Shape, target: Shape) -> dict[int, int] | None:
    """Returns where a view puts each dim, if it only adds and drops dims of size 1."""
    before = _long_dims(source)
    after = _long_dims(target)
    if [source[dim] for dim in before] != [target[dim] for dim in after]:
        return None
    return dict(zip(before, after, strict=True))


def _long_dims(shape: Shape) -> list[int]:
    return [dim for dim in range(-len(shape), 0) if shape[dim] != 1]
