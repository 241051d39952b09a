"""The kernels of bitsandbytes, and the product of fp8 matrices.

Unlike the library's own schemas, these take packed data as matrices, and no shape among their
arguments. So they can run on shards.
"""

from shardir.dialects.aten.labels import broadcast_to
from shardir.dialects.aten.op import amend, define
from shardir.dialects.dist.types import ITEM_SIZES
from shardir.dialects.rules.rule import Rule, Signature
from shardir.support.errors import ShardirError

_BITS = 4


@define("dequantize_4bit", own="(A: Tensor, absmax: Tensor, blocksize: int, quant_type: str) -> 1")
def dequantize_4bit(op: Signature) -> Rule:
    """A row consists of blocks, each with one scale. A block is a factor that stays whole."""
    per_word = 8 * ITEM_SIZES[op.input_dtypes[0]] // _BITS
    words, rest = divmod(op.args["blocksize"], per_word)
    if rest or words < 1:
        raise ShardirError(f"blocksize must be a positive multiple of {per_word}")
    return op.rule("n(bw),nb->n(bwv)", whole="wv", sizes={"w": words, "v": per_word})


@define(
    "dequantize_blockwise", own="(A: Tensor, absmax: Tensor, code: Tensor, blocksize: int) -> 1"
)
def dequantize_blockwise(op: Signature) -> Rule:
    """It unpacks the scales of a doubly quantized weight, whose blocks span the weight's rows."""
    if op.inputs[0] != op.outputs[0]:
        raise op.mismatch()
    return op.replicated()


@define("int8_vectorwise_quant", own="(A: Tensor) -> 2")
def int8_vectorwise_quant(op: Signature) -> Rule:
    return op.rule("ik->ik,i", whole="k")


amend(["dequantize_blockwise", "int8_vectorwise_quant"], constrains_plan=False)


@define("int8_linear_matmul", own="(A: Tensor, B: Tensor) -> 1")
def int8_linear_matmul(op: Signature) -> Rule:
    return op.rule("ik,jk->ij", reduce="sum")


@define(
    "int8_mm_dequant",
    own="(A: Tensor, row_stats: Tensor, col_stats: Tensor, bias: Optional[Tensor] = ...) -> 1",
)
def int8_mm_dequant(op: Signature) -> Rule:
    return op.rule("ij,i,j,j->ij" if len(op.inputs) == 4 else "ij,i,j->ij")


@define(
    "_scaled_mm",
    own="(self: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor, use_fast_accum: bool = ...) -> 1",
)
def scaled_mm(op: Signature) -> Rule:
    """Each matrix has one scale, or one for each of the result's rows or columns."""
    scales = [broadcast_to(shape, ["i", "j"]) for shape in op.inputs[2:]]
    return op.rule(([["i", "k"], ["k", "j"], *scales], [["i", "j"]]), reduce="sum", broadcast=True)
