"""Convolutions split by batch, group, and input or output channel. The spatial dims stay whole."""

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
    """With a bias the input channels cannot be split, since every rank would add the bias again."""
    x, weight, bias, y = _labels(op)
    whole, linear = (["in"], [[0, 2], [1, 2]]) if len(op.inputs) == 3 else ([], [[0], [1]])
    spec = op.present(input=x, weight=weight, bias=bias), [y]
    return op.rule(spec, reduce="sum", whole=whole, linear=linear, sizes={"group": op.args["groups"]})


@define("convolution_backward")
def convolution_backward(op: Signature) -> Rule:
    """With a bias gradient the input channels cannot be split: it lacks them, but it is not a sum over them."""
    x, weight, bias, y = _labels(op)
    spec, whole = ([y, x, weight], op.wanted(x, weight, bias)), ["in"] if op.args["output_mask"][2] else []
    return op.rule(spec, reduce="sum", whole=whole, linear=[[0]], sizes={"group": op.args["groups"]})


@local("convolution", "convolution_backward")
def own_groups(shard: Shard) -> Values:
    changed: dict[str, object] = {"groups": shard.size("group")} if shard.is_split("group") else {}
    if shard.op.arg("bias_sizes"):
        changed["bias_sizes"] = [tensor_of(shard.operands[0]).shape[1]]
    return shard.run(**changed)


@expansion("convolution")
def add_bias_apart(b: AtenBuilder, op: AtenOp) -> list[SSAValue] | None:
    if len(op.operands) < 3:
        return None
    x, weight, bias = op.operands
    shape = tensor_of(op.results[0]).shape
    y = Term(b, b.aten("convolution", x, weight, shape=shape, **(op.args | {"bias": None})))
    return [(y + Term(b, bias).view((shape[1], *[1] * len(shape[2:])))).value]


@expansion("convolution_backward")
def sum_bias_apart(b: AtenBuilder, op: AtenOp) -> list[SSAValue] | None:
    *others, bias = op.arg("output_mask")
    if not bias:
        return None
    grad, args = Term(b, op.operands[0]), op.args | {"output_mask": [*others, False]}
    types = [with_layout(result, None) for result in op.results[:-1]]
    results = b.op("convolution_backward", op.operands, types, **args) if types else ()
    return [*results, grad.sum([0, *range(2, len(grad.shape))]).like(op.results[-1])]


def _labels(op: Signature) -> tuple[list[Label], ...]:
    """The labels of the input, the weight, the bias and the output."""
    space = [None] * (len(op.inputs[0]) - 2)
    inputs, outputs = (("group", name) if op.args["groups"] > 1 else name for name in ("in", "out"))
    weight = [inputs, "out"] if op.args["transposed"] else [outputs, "in"]
    return ["batch", inputs, *space], [*weight, *space], [outputs], ["batch", outputs, *space]
