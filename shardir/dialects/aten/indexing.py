"""Reading by index. Where the indexed dim is split, each rank reads what it holds, and the results
add up.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from xdsl.ir import SSAValue

from shardir.dialects.aten.labels import broadcast_to, dims_of
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import Values, define
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.rules.rule import Label, Rule, Signature


@define("gather")
def gather(op: Signature) -> Rule:
    source, index = op.inputs
    dim = op.dim()
    if len(source) != len(index) or not source:
        return op.replicated()
    picked = dims_of(index)
    unequal: list[Label] = []
    for other in range(len(index)):
        # The index may be shorter than the source in other dims, and those cannot be split.
        if other != dim and source[other] != index[other]:
            picked[other] = f"short {other}"
            unequal += [other, picked[other]]
    spec = [dims_of(source, {dim: "row"}), picked], [picked]
    return op.rule(spec, reduce="sum", whole=unequal, linear=[[0]], located=["row"])


@define("index_select")
def index_select(op: Signature) -> Rule:
    source, index = op.inputs
    dim = op.dim()
    if not source:
        return op.replicated()
    if not index:
        spec = [dims_of(source, {dim: None}), []], [dims_of(source, {dim: None})]
        return op.rule(spec, linear=[[0]])
    spec = [dims_of(source, {dim: "row"}), [dim]], [dims_of(source)]
    return op.rule(spec, reduce="sum", linear=[[0]], located=["row"])


@local("gather", "index_select")
def read_own_rows(shard: Shard) -> Values | None:
    """Reads the rows that this rank holds, and gives zeros for the others."""
    if not shard.is_split("row"):
        return None
    found, foreign = shard.locate("row", shard.operands[1])
    (read,) = shard.run(shard.operands[0], found)
    return zero_foreign(shard, read, foreign, dims_after(shard))


@define("index.Tensor")
def index(op: Signature) -> Rule:
    found = IndexLabels.of(op, op.inputs[1:])
    if found is None:
        return op.replicated()
    spec = [found.source, *found.indices], [found.picked]
    return op.rule(spec, reduce="sum", linear=[[0]], broadcast=True, located=found.rows)


@local("index")
def read_own_elements(shard: Shard) -> Values | None:
    """Reads the elements that this rank holds, and gives zeros for the others."""
    own = own_indices(shard, shard.operands[1:])
    if own is None:
        return None
    indices, foreign, trailing = own
    (read,) = shard.run(shard.operands[0], *indices)
    return zero_foreign(shard, read, foreign, trailing)


class IndexLabels(NamedTuple):
    """The labels of the tensors in advanced indexing: `picked = source[indices]`."""

    source: list[Label]
    indices: list[list[Label]]
    picked: list[Label]
    rows: list[Label]
    """The dims of the source that are indexed."""
    picks: list[Label]
    """The dims of the index tensors, once they are broadcast against each other."""

    @staticmethod
    def of(op: Signature, shapes: Sequence[Shape]) -> "IndexLabels | None":
        """Returns the labels for index tensors of these shapes.

        It returns None for a boolean index, since what that picks depends on its values.
        """
        has_mask = not {"i1", "ui8"}.isdisjoint(op.input_dtypes[1 : len(shapes) + 1])
        if not shapes or has_mask:
            return None
        is_indexed = op.args.get("indices", [True] * len(shapes))
        indexed = [dim for dim, present in enumerate(is_indexed) if present]
        rows: dict[int, Label] = {dim: f"row {dim}" for dim in indexed}
        picks: list[Label] = [f"pick {i}" for i in range(max(map(len, shapes)))]
        others = [dim for dim in range(len(op.inputs[0])) if dim not in rows]
        # As in NumPy, the picks stand where the indexed dims were if those are adjacent, and
        # else in front.
        are_adjacent = indexed[-1] - indexed[0] == len(indexed) - 1
        at = indexed[0] if are_adjacent else 0
        return IndexLabels(
            source=dims_of(op.inputs[0], rows),
            indices=[broadcast_to(shape, picks) for shape in shapes],
            picked=[*others[:at], *picks, *others[at:]],
            rows=list(rows.values()),
            picks=picks,
        )


def own_indices(
    shard: Shard, indices: Sequence[SSAValue]
) -> tuple[list[SSAValue], SSAValue, int] | None:
    """Translates global indices into this rank's shard, or returns None if no indexed dim is split.

    It returns the local indices, a mask of those that point into another rank's shard, and the
    number of result dims that follow the indices' dims.
    """
    op = shard.op.signature
    b = shard.builder
    found = IndexLabels.of(op, op.inputs[1 : len(indices) + 1])
    if found is None or not any(map(shard.is_split, found.rows)):
        return None
    own = list(indices)
    masks = []
    for i, (row, index) in enumerate(zip(found.rows, indices, strict=True)):
        if shard.is_split(row):
            from_end = b.aten("add", index, other=shard.global_size(row))
            is_negative = b.aten("lt", index, other=0, dtype="i1")
            own[i], mask = shard.locate(row, b.aten("where", is_negative, from_end, index))
            masks.append(mask)
    foreign = reduce(lambda one, other: b.aten("logical_or", one, other), masks)
    trailing = len(found.picked) - found.picked.index(found.picks[-1]) - 1 if found.picks else 0
    return own, foreign, trailing


def dims_after(shard: Shard) -> int:
    """Returns how many dims follow those of the index, in an op with a `dim` and an `index`."""
    op = shard.op.signature
    source, index = op.inputs[:2]
    return 0 if len(index) == len(source) else len(source) - op.dim() - 1


def zero_foreign(shard: Shard, values: SSAValue, foreign: SSAValue, trailing: int) -> SSAValue:
    """Returns `values` with zeros where `foreign` says that the index is another rank's.

    `values` has `trailing` more dims after those of the mask.
    """
    b = shard.builder
    if trailing:
        foreign = b.aten("view", foreign, shape=tensor_of(foreign).shape + (1,) * trailing)
    return b.masked_fill(values, foreign, 0)
