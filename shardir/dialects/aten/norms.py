"""Layer, RMS and group norm. They stay fused, and what they normalise stays whole."""

import math

from shardir.dialects.aten.labels import dims_of
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import Values, define
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.rules.rule import Label, Rule, Signature


@define("native_layer_norm", "_fused_rms_norm")
def layer_norm(op: Signature) -> Rule:
    x, weight, statistic = _trailing(op, op.inputs[0])
    inputs = op.present(input=x, weight=weight, bias=weight)
    return op.rule((inputs, [x, statistic, statistic][: len(op.outputs)]), whole=weight)


@define("native_layer_norm_backward")
def layer_norm_backward(op: Signature) -> Rule:
    x, weight, statistic = _trailing(op, op.inputs[1])
    inputs = op.present(
        grad_out=x, input=x, mean=statistic, rstd=statistic, weight=weight, bias=weight
    )
    return op.rule((inputs, op.wanted(x, weight, weight)), reduce="sum", whole=weight, linear=[[0]])


@define("_fused_rms_norm_backward")
def rms_norm_backward(op: Signature) -> Rule:
    x, weight, statistic = _trailing(op, op.inputs[1])
    inputs = op.present(grad_out=x, input=x, rstd=statistic, weight=weight)
    return op.rule((inputs, op.wanted(x, weight)), reduce="sum", whole=weight, linear=[[0]])


@define("native_group_norm")
def group_norm(op: Signature) -> Rule:
    x, weight, statistic = _grouped(op.inputs[0])
    return op.rule((op.present(input=x, weight=weight, bias=weight), [x, statistic, statistic]))


@define("native_group_norm_backward")
def group_norm_backward(op: Signature) -> Rule:
    x, weight, statistic = _grouped(op.inputs[1])
    inputs = op.present(grad_out=x, input=x, mean=statistic, rstd=statistic, weight=weight)
    spec = inputs, op.wanted(x, weight, weight)
    return op.rule(spec, reduce="sum", whole=["channel", *x[2:]], linear=[[0]])


@local("native_group_norm", "native_group_norm_backward")
def own_groups(shard: Shard) -> Values:
    """Runs group norm with this rank's sizes, which the kernel takes as arguments."""
    rows, channels, *space = tensor_of(shard.operands[0]).shape
    return shard.run(N=rows, C=channels, HxW=math.prod(space), group=shard.size("group"))


def _trailing(op: Signature, shape: Shape) -> tuple[list[Label], ...]:
    """Returns the labels of the input, a weight and a statistic, for a norm over the last dims."""
    dims = dims_of(shape)
    count = len(op.args["normalized_shape"])
    return dims, dims[-count:], dims[:-count] + [()] * count


def _grouped(shape: Shape) -> tuple[list[Label], ...]:
    """Returns the labels of the input, a weight and a statistic, for group norm."""
    channels = ("group", "channel")
    return dims_of(shape, {1: channels}), [channels], [0, "group"]
