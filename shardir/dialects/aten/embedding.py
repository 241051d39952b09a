"""Embeddings. With a split vocabulary each rank looks up the rows that it holds, and the results add up."""

from shardir.dialects.aten.labels import dims_of
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import Values, define
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.rules.rule import Rule, Signature


@define("embedding")
def embedding(op: Signature) -> Rule:
    ids = dims_of(op.inputs[1])
    return op.rule(([["row", "width"], ids], [[*ids, "width"]]), reduce="sum", linear=[[0]], located=["row"])


@define("embedding_dense_backward")
def embedding_backward(op: Signature) -> Rule:
    ids = dims_of(op.inputs[1])
    counted = ids if op.args.get("scale_grad_by_freq") else []
    spec = [[*ids, "width"], ids], [["row", "width"]]
    return op.rule(spec, reduce="sum", whole=counted, linear=[[0]], fresh=True, located=["row"])


@local("embedding")
def look_up_own_rows(shard: Shard) -> Values | None:
    if not shard.is_split("row"):
        return None
    b, (weight, indices) = shard.builder, shard.operands
    found, foreign = shard.locate("row", indices)
    (rows,) = shard.run(weight, found, padding_idx=-1)
    foreign = b.aten("view", foreign, shape=(*tensor_of(foreign).shape, 1))
    return b.aten("masked_fill", rows, foreign, dtype=tensor_of(rows).dtype, value=0)


@local("embedding_dense_backward")
def sum_into_own_rows(shard: Shard) -> Values | None:
    """The gradient of this rank's rows of the table.

    Tokens whose rows other ranks hold go to a padding row, which the kernel skips: the real one, or one added at the
    end.
    """
    if not shard.is_split("row"):
        return None
    b, (grad, indices), (rows, width) = shard.builder, shard.operands, tensor_of(shard.types[0]).shape
    found, foreign = shard.locate("row", indices)
    padding = shard.position_of("row", shard.op.arg("padding_idx", -1))
    padding, count = (rows, rows + 1) if padding is None else (padding, rows)
    found = b.aten("masked_fill", found, foreign, dtype=tensor_of(found).dtype, value=padding)
    args = shard.op.args | {"num_weights": count, "padding_idx": padding}
    table = b.aten("embedding_dense_backward", grad, found, shape=(count, width), dtype=tensor_of(grad).dtype, **args)
    return table if count == rows else b.aten("slice", table, shape=(rows, width), dim=0, start=0, end=rows, step=1)
