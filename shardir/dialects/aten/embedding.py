"""Embeddings. With a split vocabulary each rank looks up the rows that it holds, and the results
add up.
"""

from shardir.dialects.aten.labels import dims_of
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import Values, define
from shardir.dialects.dist.types import tensor_of, tensor_type
from shardir.dialects.rules.rule import Rule, Signature


@define("embedding")
def embedding(op: Signature) -> Rule:
    ids = dims_of(op.inputs[1])
    spec = [["row", "width"], ids], [[*ids, "width"]]
    return op.rule(spec, reduce="sum", linear=[[0]], located=["row"])


@define("embedding_dense_backward")
def embedding_backward(op: Signature) -> Rule:
    ids = dims_of(op.inputs[1])
    # To scale by frequency, a rank must count the tokens of the whole batch.
    counted = ids if op.args.get("scale_grad_by_freq") else []
    spec = [[*ids, "width"], ids], [["row", "width"]]
    return op.rule(spec, reduce="sum", whole=counted, linear=[[0]], fresh=True, located=["row"])


@local("embedding")
def look_up_own_rows(shard: Shard) -> Values | None:
    """Looks up the tokens whose rows this rank holds, and gives zeros for the others."""
    if not shard.is_split("row"):
        return None
    b = shard.builder
    weight, indices = shard.operands
    found, foreign = shard.locate("row", indices)
    (rows,) = shard.run(weight, found, padding_idx=-1)
    foreign = b.aten("view", foreign, shape=(*tensor_of(foreign).shape, 1))
    return b.masked_fill(rows, foreign, 0)


@local("embedding_dense_backward")
def sum_into_own_rows(shard: Shard) -> Values | None:
    """Computes the gradient of this rank's rows of the table.

    Tokens whose rows other ranks hold go to a padding row, which the kernel skips. That is the real
    one if this rank holds it, and else one that is added at the end.
    """
    if not shard.is_split("row"):
        return None
    b = shard.builder
    grad, indices = shard.operands
    rows, width = tensor_of(shard.types[0]).shape
    found, foreign = shard.locate("row", indices)
    padding = shard.position_of("row", shard.op.arg("padding_idx", -1))
    count = rows
    if padding is None:
        padding = rows
        count = rows + 1
    found = b.masked_fill(found, foreign, padding)
    args = shard.op.args | {"num_weights": count, "padding_idx": padding}
    type_ = tensor_type((count, width), tensor_of(grad).dtype)
    (table,) = b.op("embedding_dense_backward", [grad, found], [type_], **args)
    if count == rows:
        return table
    return b.aten("slice", table, shape=(rows, width), dim=0, start=0, end=rows, step=1)
