"""Rewrites advanced indexing in forms that split better."""

import math

from xdsl.ir import SSAValue

from shardir.dialects.aten.labels import broadcast
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import Tensor, tensor_of
from shardir.frontend.importer.core import CoreBuilder, producer, shape_of
from shardir.frontend.importer.rewrites import Args, rewrite


@rewrite("index.Tensor")
def _index(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue | None:
    """Rewrites `x[arange(len(x)), i]` as a `gather`, whose rule shows that rows are independent."""
    if (index := _index_within_rows(b, args)) is None:
        return None
    picked = b.aten("gather", args["self"], index, shape=shape_of(index), dtype=out.dtype, dim=1)
    return b.view(picked, out.shape)


@rewrite("index_put.default")
def _index_put(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue | None:
    """Rewrites the backward of `_index` as a `scatter_add`, and `x[mask] = number` as a `where`."""
    if not args["accumulate"]:
        return _masked_assignment(b, args, out)
    if (index := _index_within_rows(b, args)) is None:
        return None
    picked = (*broadcast(*map(shape_of, args["indices"])), *out.shape[2:])
    updates = b.view(b.expand(args["values"], picked), shape_of(index))
    zeros = {"onto_zeros": True} if b.is_zeros(args["self"]) else {}
    return b.op("scatter_add", [args["self"], index, updates], [args["self"].type], dim=1, **zeros)[
        0
    ]


def _masked_assignment(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue | None:
    """Rewrites `x[mask] = number` or `x[:, mask] = number` as a pointwise op."""
    *skipped, mask = args["indices"]
    is_one_mask = not any(skipped) and tensor_of(mask).dtype == "i1"
    if not is_one_mask or math.prod(shape_of(args["values"])) != 1:
        return None
    dims_after_mask = len(out.shape) - len(skipped) - len(shape_of(mask))
    mask = b.view(mask, (*shape_of(mask), *[1] * dims_after_mask))
    number = b.cast(b.view(args["values"], ()), out.dtype)
    return b.aten("where", mask, number, args["self"])


def _index_within_rows(b: CoreBuilder, args: Args) -> SSAValue | None:
    """Returns the second of two indices in the form that `gather` takes along dim 1.

    Returns None unless the first index only counts the rows.
    """
    indices = args["indices"]
    if len(indices) != 2 or not all(map(_holds_integers, indices)):
        return None
    rows, columns, *rest = shape_of(args["self"])
    picks = broadcast(*map(shape_of, indices))
    one_per_row = (rows, *[1] * (len(picks) - 1))
    if picks[:1] != (rows,) or not _counts_up(indices[0], one_per_row):
        return None
    index = b.cast(indices[1], "i64")
    is_negative = b.aten("lt", index, other=0, dtype="i1")  # `gather` takes no negative index
    index = b.aten("where", is_negative, b.aten("add", index, other=columns), index)
    picks_per_row = math.prod(picks[1:])
    index = b.view(b.expand(index, picks), (rows, picks_per_row, *[1] * len(rest)))
    return b.expand(index, (rows, picks_per_row, *rest))


def _holds_integers(index: SSAValue | None) -> bool:
    return index is not None and tensor_of(index).dtype in ("i32", "i64")


def _counts_up(value: SSAValue, shape: Shape) -> bool:
    """Whether a value is 0, 1, 2, ... in that shape."""
    if shape_of(value) != shape:
        return False
    while view := producer(value, "view"):
        value = view.operands[0]
    arange = producer(value, "arange")
    return arange is not None and arange.arg("start") == 0 and arange.arg("step") == 1
