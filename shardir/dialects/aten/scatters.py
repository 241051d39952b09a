"""Writing by index.

An op that adds may split the indexed dim: each rank adds what falls in its part. It may split the
updates as well, for a partial sum, if `onto_zeros = true` says that its first operand is all zeros,
as it is in a backward pass.
"""

from collections.abc import Sequence

from shardir.dialects.aten.indexing import IndexLabels, dims_after, own_indices, zero_foreign
from shardir.dialects.aten.labels import broadcast_to, dims_of
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import Values, define
from shardir.dialects.rules.rule import Label, Labels, Rule, Signature


@define("scatter.src,value,reduce,value_reduce", "scatter_reduce.two")
def scatter(op: Signature) -> Rule:
    labels = _scattered(op)
    if labels is None:
        return op.replicated()
    linear = [[0, 2]] if len(op.inputs) == 3 and "reduce" not in op.args else []
    return op.rule((labels, labels[:1]), whole=["row"], linear=linear)


@define("scatter_add", hints=("onto_zeros",))
def scatter_add(op: Signature) -> Rule:
    labels = _scattered(op)
    if labels is None or op.inputs[1] != op.inputs[2]:
        return scatter(op)
    return _adding(op, labels, ["row"])


@define("index_add", hints=("onto_zeros",))
def index_add(op: Signature) -> Rule:
    labels = _by_rows(op)
    return op.replicated() if labels is None else _adding(op, labels, ["row"])


@define("index_copy", "index_fill.int_Scalar,int_Tensor", "index_reduce")
def index_copy(op: Signature) -> Rule:
    labels = _by_rows(op)
    return op.replicated() if labels is None else op.rule((labels, labels[:1]), whole=["row"])


@local("scatter_add", "index_add")
def add_to_own_rows(shard: Shard) -> Values | None:
    """Adds the updates that fall in this rank's rows, and zeros for the others."""
    if not shard.is_split("row"):
        return None
    target, index, updates = shard.operands
    found, foreign = shard.locate("row", index)
    return shard.run(target, found, zero_foreign(shard, updates, foreign, dims_after(shard)))


@define("index_put", hints=("onto_zeros",))
def index_put(op: Signature) -> Rule:
    found = IndexLabels.of(op, op.inputs[1:-1])
    if found is None or len(op.inputs[-1]) > len(found.picked):
        return op.replicated()
    labels = [found.source, *found.indices, broadcast_to(op.inputs[-1], found.picked)]
    if op.args.get("accumulate"):
        return _adding(op, labels, found.rows, broadcast=True)
    linear = [[0, len(labels) - 1]]
    return op.rule((labels, labels[:1]), whole=found.rows, linear=linear, broadcast=True)


@local("index_put")
def add_to_own_elements(shard: Shard) -> Values | None:
    """Adds the updates that fall in this rank's elements, and zeros for the others."""
    target, *indices, updates = shard.operands
    own = own_indices(shard, indices)
    if own is None:
        return None
    indices, foreign, trailing = own
    return shard.run(target, *indices, zero_foreign(shard, updates, foreign, trailing))


def _adding(
    op: Signature, labels: Sequence[Labels], rows: list[Label], broadcast: bool = False
) -> Rule:
    """Returns the rule of an op that adds its last operand into some `rows` of its first."""
    updates = len(labels) - 1
    zeros = op.args.get("onto_zeros")
    linear = [[updates], [0, updates]] if zeros else [[0, updates]]
    reduce = "sum" if zeros else None
    return op.rule(
        (labels, labels[:1]), reduce=reduce, linear=linear, broadcast=broadcast, located=rows
    )


def _scattered(op: Signature) -> list[Labels] | None:
    """Returns the labels of the target, the index and the updates of a `scatter`.

    A dim in which their sizes differ cannot be split. It returns None if their ranks differ or are
    0.
    """
    target, *others = op.inputs
    if not target or any(len(shape) != len(target) for shape in others):
        return None
    dim = op.dim()
    shared = [
        d if all(shape[d] == size for shape in others) else None for d, size in enumerate(target)
    ]
    picks = "pick" if len({shape[dim] for shape in others}) == 1 else None
    along_dim = ["row"] + [picks] * len(others)
    return [[*shared[:dim], label, *shared[dim + 1 :]] for label in along_dim]


def _by_rows(op: Signature) -> list[Labels] | None:
    """Returns the labels of the operands of an op such as `index_add`, or None for scalars."""
    target, index, *updates = op.inputs
    if not target or not index:
        return None
    dim = op.dim()
    return [
        dims_of(target, {dim: "row"}),
        ["pick"],
        *(dims_of(shape, {dim: "pick"}) for shape in updates),
    ]
