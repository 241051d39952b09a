"""The ops of a mixture of experts. Each row has an expert, which `ids` names, and the experts'
weights are stacked.

    %y = aten.expert_mm(%x, %w, %ids, %bias)  y[i] = x[i] @ w[ids[i]] + bias[ids[i]]
    %dw = aten.expert_outer(%x, %dy, %ids)    dw[e] = the sum of outer(x[i], dy[i]) over e's rows
    %y = aten.expert_select(%table, %ids)     y[i] = table[ids[i]]
    %t = aten.expert_sum(%x, %ids)            t[e] = the sum of x[i] over e's rows

The bias is optional, and `transposed = true` multiplies by each weight's transpose. A row whose id
is past the last expert has none: its product is zero, and no sum counts it.

As captured, the rows are in the order of the tokens, and a rank needs all experts. With
`sorted = true` they come from `dist.dispatch`: their dim is `(expert, slot)`, so the experts can be
split, and `ids` counts a rank's own experts.
"""

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import AtenOp, Values, define
from shardir.dialects.rules.rule import Label, Labels, Linear, Rule, Signature
from shardir.support.errors import ShardirError

IDS_POSITIONS = {
    "aten.expert_mm": 2,
    "aten.expert_outer": 2,
    "aten.expert_select": 1,
    "aten.expert_sum": 1,
}
"""Where each expert op has `ids` among its operands."""

_PRODUCT = (
    "(x: Tensor, w: Tensor, ids: Tensor, bias: Optional[Tensor], transposed: bool = ..., sorted: "
    "bool = ...) -> 1"
)


def is_expert_op(op: Operation) -> bool:
    """Returns whether an op treats each row by its expert, as `aten.expert_mm` does."""
    return op.name in IDS_POSITIONS


def ids_of(op: AtenOp) -> SSAValue:
    """Returns the operand of an expert op that names each row's expert."""
    return op.operands[IDS_POSITIONS[op.name]]


def weights_of(op: AtenOp) -> list[SSAValue]:
    """Returns the operands whose dim 0 counts the experts."""
    expert = op.rule.names["expert"]
    operands = zip(op.operands, op.rule.operands, strict=True)
    return [value for value, dims in operands if dims[0] == (expert,)]


@define("expert_mm", own=_PRODUCT)
def expert_mm(op: Signature) -> Rule:
    row = _row(op)
    weight = ["expert", "out", "in"] if op.args.get("transposed") else ["expert", "in", "out"]
    operands: list[Labels] = [[row, "in"], weight, [row]]
    if len(op.inputs) <= 3:
        return _rule(op, operands, [row, "out"], ids=2, linear=[[0], [1]])
    bias = ["expert", "out"]
    return _rule(op, [*operands, bias], [row, "out"], ids=2, linear=[], located=["in"])


@define("expert_outer", own="(x: Tensor, dy: Tensor, ids: Tensor, sorted: bool = ...) -> 1")
def expert_outer(op: Signature) -> Rule:
    row = _row(op)
    operands: list[Labels] = [[row, "in"], [row, "out"], [row]]
    return _rule(op, operands, ["expert", "in", "out"], ids=2, linear=[[0], [1]])


@define("expert_select", own="(table: Tensor, ids: Tensor, sorted: bool = ...) -> 1")
def expert_select(op: Signature) -> Rule:
    row = _row(op)
    features = range(1, len(op.inputs[0]))
    return _rule(op, [["expert", *features], [row]], [row, *features], ids=1, linear=[[0]])


@define("expert_sum", own="(x: Tensor, ids: Tensor, sorted: bool = ...) -> 1")
def expert_sum(op: Signature) -> Rule:
    row = _row(op)
    features = range(1, len(op.inputs[0]))
    return _rule(op, [[row, *features], [row]], ["expert", *features], ids=1, linear=[[0]])


@local("expert_mm")
def add_bias_once(shard: Shard) -> Values | None:
    """Drops the bias on all but the first of the ranks that hold the terms of a partial product."""
    has_bias = len(shard.operands) > 3
    if has_bias and shard.is_split("in") and shard.position_of("in", 0) is None:
        return shard.run(*shard.operands[:3])
    return None


def _row(op: Signature) -> Label:
    return ("expert", "slot") if op.args.get("sorted") else "row"


def _rule(
    op: Signature,
    operands: list[Labels],
    result: Labels,
    ids: int,
    linear: Linear,
    located: Labels = (),
) -> Rule:
    """Returns the rule of an expert op. `ids` is the position of that operand."""
    if op.input_dtypes[ids] not in ("i32", "i64"):
        raise ShardirError(f"the experts' ids must be i32 or i64, not {op.input_dtypes[ids]}")
    whole = [] if op.args.get("sorted") else ["expert"]
    return op.rule((operands, [result]), reduce="sum", whole=whole, linear=linear, located=located)
