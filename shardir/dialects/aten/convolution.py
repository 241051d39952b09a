"""Convolutions split by batch, group, and input or output channel. Spatial dims take halos."""

from __future__ import annotations

from xdsl.ir import SSAValue

from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.aten.formulas import Term, expansion
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import AtenOp, Values, define
from shardir.dialects.dist.types import tensor_of, with_layout
from shardir.dialects.rules.rule import Label, Rule, Signature


@define("convolution")
def convolution(op: Signature) -> Rule:
    x, weight, bias, y = _labels(op)
    has_bias = len(op.inputs) == 3
    # With a bias the input channels cannot be split, since every rank would add the bias again.
    whole = ["in"] if has_bias else []
    linear = [[0, 2], [1, 2]] if has_bias else [[0], [1]]
    spec = op.present(input=x, weight=weight, bias=bias), [y]
    sizes = {"group": op.args["groups"]}
    return op.rule(spec, reduce="sum", whole=whole, linear=linear, sizes=sizes)


@define("convolution_backward")
def convolution_backward(op: Signature) -> Rule:
    x, weight, bias, y = _labels(op)
    spec = [y, x, weight], op.wanted(x, weight, bias)
    # The bias's gradient lacks the input channels but is no sum over them, so they stay whole.
    whole = ["in"] if op.args["output_mask"][2] else []
    sizes = {"group": op.args["groups"]}
    return op.rule(spec, reduce="sum", whole=whole, linear=[[0]], sizes=sizes)


@local("convolution", "convolution_backward")
def own_groups(shard: Shard) -> Values:
    """Runs the convolution with this rank's numbers of groups and of output channels."""
    changed: dict[str, object] = {"groups": shard.size("group")} if shard.is_split("group") else {}
    if shard.op.arg("bias_sizes"):
        changed["bias_sizes"] = [tensor_of(shard.operands[0]).shape[1]]
    return shard.run(**changed)


@expansion("convolution")
def add_bias_apart(b: AtenBuilder, op: AtenOp) -> list[SSAValue] | None:
    """Adds the bias in an op of its own, so that the input channels can be split."""
    if len(op.operands) < 3:
        return None
    x, weight, bias = op.operands
    shape = tensor_of(op.results[0]).shape
    y = Term(b, b.aten("convolution", x, weight, shape=shape, **(op.args | {"bias": None})))
    per_channel = Term(b, bias).view((shape[1], *[1] * len(shape[2:])))
    return [(y + per_channel).value]


@expansion("convolution_backward")
def sum_bias_apart(b: AtenBuilder, op: AtenOp) -> list[SSAValue] | None:
    """Sums the bias's gradient in an op of its own, so that the input channels can be split."""
    *others, bias = op.arg("output_mask")
    if not bias:
        return None
    grad = Term(b, op.operands[0])
    args = op.args | {"output_mask": [*others, False]}
    types = [with_layout(result, None) for result in op.results[:-1]]
    results = b.op("convolution_backward", op.operands, types, **args) if types else ()
    return [*results, grad.sum([0, *range(2, len(grad.shape))]).like(op.results[-1])]


def _labels(op: Signature) -> tuple[list[Label], ...]:
    """Returns the labels of the input, the weight, the bias and the output."""
    space = [None] * (len(op.inputs[0]) - 2)
    is_grouped = op.args["groups"] > 1
    inputs = ("group", "in") if is_grouped else "in"
    outputs = ("group", "out") if is_grouped else "out"
    weight = [inputs, "out"] if op.args["transposed"] else [outputs, "in"]
    return ["batch", inputs, *space], [*weight, *space], [outputs], ["batch", outputs, *space]
