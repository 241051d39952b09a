"""The two ops that move rows into and out of a packed tensor. Each is the other's gradient.

    %y = aten.take_rows(%x, %index)    y[p, i] = x[p, index[p, i]]
    %y = aten.sum_rows(%x, %index)     y[p, j] = the sum of x[p, i] where index[p, i] = j

Dim 0 counts the parts, one for each data rank and microbatch, and rows stay within their part. The
tensor that `index` points into may have a dim 0 of size 1, and then all parts share it.
"""

from shardir.dialects.aten.op import define
from shardir.dialects.dist.layout import Shape
from shardir.dialects.rules.rule import Label, Rule, Signature
from shardir.support.errors import ShardirError

_SCHEMA = "(self: Tensor, index: Tensor) -> 1"


@define("take_rows", own=_SCHEMA)
def take_rows(op: Signature) -> Rule:
    table, picked = _labels(op, op.inputs[0])
    return op.rule(([table, picked[:2]], [picked]), linear=[[0]])


@define("sum_rows", own=_SCHEMA)
def sum_rows(op: Signature) -> Rule:
    table, picked = _labels(op, op.outputs[0])
    return op.rule(([picked, picked[:2]], [table]), reduce="sum", linear=[[0]])


def _labels(op: Signature, table: Shape) -> tuple[list[Label], list[Label]]:
    """Returns the labels of the tensor that the index points into, and of the other one."""
    if op.input_dtypes[1] != "i64" or op.input_dtypes[0] != op.output_dtypes[0]:
        raise ShardirError("expected an index of i64, and a result of the first operand's dtype")
    features = range(2, len(table))
    part = () if table[0] == 1 else "part"
    return [part, None, *features], ["part", "pick", *features]
