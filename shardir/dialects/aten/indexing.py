"""Reading by index. Where the indexed dim is split, each rank reads what it holds, and the results add up."""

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
    (source, index), dim = op.inputs, op.dim()
    if len(source) != len(index) or not source:
        return op.replicated()
    picked = [d if d == dim or source[d] == index[d] else f"short {d}" for d in range(len(index))]
    spec = [dims_of(source, {dim: "row"}), picked], [picked]
    unequal = [label for d, label in enumerate(picked) if label != d for label in (d, label)]
    return op.rule(spec, reduce="sum", whole=unequal, linear=[[0]], located=["row"])


@define("index_select")
def index_select(op: Signature) -> Rule:
    (source, index), dim = op.inputs, op.dim()
    if not source or not index:
        return op.replicated()
    spec = [dims_of(source, {dim: "row"}), [dim]], [dims_of(source)]
    return op.rule(spec, reduce="sum", linear=[[0]], located=["row"])


@local("gather", "index_select")
def read_own_rows(shard: Shard) -> Values | None:
    if not shard.is_split("row"):
        return None
    found, foreign = shard.locate("row", shard.operands[1])
    (read,) = shard.run(shard.operands[0], found)
    return without(shard, read, foreign, dims_after(shard))


@define("index.Tensor")
def index(op: Signature) -> Rule:
    if (found := Advanced.of(op, op.inputs[1:])) is None:
        return op.replicated()
    spec = [found.source, *found.indices], [found.picked]
    return op.rule(spec, reduce="sum", linear=[[0]], broadcast=True, located=found.rows)


@local("index")
def read_own_elements(shard: Shard) -> Values | None:
    if (own := own_indices(shard, shard.operands[1:])) is None:
        return None
    indices, foreign, trailing = own
    return without(shard, shard.run(shard.operands[0], *indices)[0], foreign, trailing)


class Advanced(NamedTuple):
    """The labels of `source[indices]`."""

    source: list[Label]
    indices: list[list[Label]]
    picked: list[Label]
    rows: list[Label]
    """The dims of the source that are indexed."""
    picks: list[Label]
    """The dims of the index tensors, once they are broadcast against each other."""

    @staticmethod
    def of(op: Signature, shapes: Sequence[Shape]) -> "Advanced | None":
        """None for a boolean index, since what it picks depends on its values."""
        if not shapes or not {"i1", "ui8"}.isdisjoint(op.input_dtypes[1 : len(shapes) + 1]):
            return None
        indexed = [dim for dim, present in enumerate(op.args.get("indices", [True] * len(shapes))) if present]
        rows: dict[int, Label] = {dim: f"row {dim}" for dim in indexed}
        picks: list[Label] = [f"pick {i}" for i in range(max(map(len, shapes)))]
        others = [dim for dim in range(len(op.inputs[0])) if dim not in rows]
        at = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
        indices = [broadcast_to(shape, picks) for shape in shapes]
        return Advanced(
            dims_of(op.inputs[0], rows), indices, [*others[:at], *picks, *others[at:]], [*rows.values()], picks
        )


def own_indices(shard: Shard, indices: Sequence[SSAValue]) -> tuple[list[SSAValue], SSAValue, int] | None:
    """Translates global indices into this rank's shard. Gives None if no indexed dim is split.

    Returns the local indices, a mask of those that point into another rank's shard, and the number of result dims that
    follow the indices' dims.
    """
    op, rule, b = shard.op.signature, shard.assignment.rule, shard.builder
    found = Advanced.of(op, op.inputs[1 : len(indices) + 1])
    if found is None or not any(map(shard.is_split, found.rows)):
        return None
    own, masks = list(indices), []
    for i, (row, index) in enumerate(zip(found.rows, indices, strict=True)):
        if shard.is_split(row):
            from_end = b.aten("add", index, other=rule.sizes[rule.names[row]])
            own[i], mask = shard.locate(row, b.aten("where", b.aten("lt", index, other=0, dtype="i1"), from_end, index))
            masks.append(mask)
    trailing = len(found.picked) - found.picked.index(found.picks[-1]) - 1 if found.picks else 0
    return own, reduce(lambda one, other: b.aten("logical_or", one, other), masks), trailing


def dims_after(shard: Shard) -> int:
    """How many dims of an op with a `dim` and an `index` follow the index's last."""
    op = shard.op.signature
    return 0 if len(op.inputs[1]) == len(op.inputs[0]) else len(op.inputs[0]) - op.dim() - 1


def without(shard: Shard, values: SSAValue, foreign: SSAValue, trailing: int) -> SSAValue:
    """`values`, with zeros where the mask `foreign` says that the index points into another rank's shard."""
    b = shard.builder
    mask = b.aten("view", foreign, shape=tensor_of(foreign).shape + (1,) * trailing) if trailing else foreign
    return b.aten("masked_fill", values, mask, dtype=tensor_of(values).dtype, value=0)
