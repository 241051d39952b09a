"""Advanced indexing in forms that split better."""

import math

from xdsl.ir import SSAValue

from shardir.dialects.aten.labels import broadcast
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import Tensor, tensor_of
from shardir.frontend.importer.core import Core, producer, shape_of
from shardir.frontend.importer.rewrites import Args, rewrite


@rewrite("index.Tensor")
def _index(b: Core, args: Args, out: Tensor) -> SSAValue | None:
    """`x[arange(len(x)), i]` picks within each row, which `gather` says without tying the rows together."""
    if (index := _within_rows(b, args)) is None:
        return None
    return b.view(b.aten("gather", args["self"], index, shape=shape_of(index), dtype=out.dtype, dim=1), out.shape)


@rewrite("index_put.default")
def _index_put(b: Core, args: Args, out: Tensor) -> SSAValue | None:
    if not args["accumulate"]:
        return _masked_assignment(b, args, out)
    if (index := _within_rows(b, args)) is None:
        return None
    picked = (*broadcast(*map(shape_of, args["indices"])), *out.shape[2:])
    updates = b.view(b.expand(args["values"], picked), shape_of(index))
    zeros = {"onto_zeros": True} if b.is_zeros(args["self"]) else {}
    return b.op("scatter_add", [args["self"], index, updates], [args["self"].type], dim=1, **zeros)[0]


def _masked_assignment(b: Core, args: Args, out: Tensor) -> SSAValue | None:
    """`x[mask] = number` is pointwise."""
    *skipped, mask = args["indices"]
    if any(skipped) or tensor_of(mask).dtype != "i1" or math.prod(shape_of(args["values"])) != 1:
        return None
    mask = b.view(mask, (*shape_of(mask), *[1] * (len(out.shape) - len(skipped) - len(shape_of(mask)))))
    return b.aten("where", mask, b.cast(b.view(args["values"], ()), out.dtype), args["self"])


def _within_rows(b: Core, args: Args) -> SSAValue | None:
    """If the first of two indices only counts the rows: the second, as `gather` takes it along dim 1."""
    indices = args["indices"]
    if len(indices) != 2 or any(index is None or tensor_of(index).dtype not in ("i32", "i64") for index in indices):
        return None
    (rows, columns, *rest), picks = shape_of(args["self"]), broadcast(*map(shape_of, indices))
    if picks[:1] != (rows,) or not _counts(indices[0], (rows, *[1] * (len(picks) - 1))):
        return None
    index, count = b.cast(indices[1], "i64"), math.prod(picks[1:])
    index = b.aten("where", b.aten("lt", index, other=0, dtype="i1"), b.aten("add", index, other=columns), index)
    return b.expand(b.view(b.expand(index, picks), (rows, count, *[1] * len(rest))), (rows, count, *rest))


def _counts(value: SSAValue, shape: Shape) -> bool:
    """Whether a value is 0, 1, 2, ... in that shape."""
    if shape_of(value) != shape:
        return False
    while view := producer(value, "view"):
        value = view.operands[0]
    return (op := producer(value, "arange")) is not None and (op.arg("start"), op.arg("step")) == (0, 1)
