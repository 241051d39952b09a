"""Layer, RMS and group norm. They stay fused, and what they normalise stays whole.

Group norm also has an expansion, for an image whose height or width is split.
"""

import math

from shardir.dialects.aten.formulas import Term, formula
from shardir.dialects.aten.labels import dims_of
from shardir.dialects.aten.local import Shard, local
from shardir.dialects.aten.op import AtenOp, Values, define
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


@formula("native_group_norm")
def expand_group_norm(op: AtenOp, x: Term, *others: Term) -> list[Term]:
    grouped = _in_groups(op, x)
    given = _by_channel(op, grouped, others, "weight", "bias")
    dims = range(2, len(grouped.shape))
    mean = grouped.mean(dims)
    centred = grouped - mean
    rstd = ((centred * centred).mean(dims) + op.arg("eps")).apply("rsqrt")
    y = centred * (rstd * given["weight"] if "weight" in given else rstd)
    return [y + given["bias"] if "bias" in given else y, mean, rstd]


@formula("native_group_norm_backward")
def expand_group_norm_backward(
    op: AtenOp, grad: Term, x: Term, mean: Term, rstd: Term, *others: Term
) -> list[Term]:
    grad = _in_groups(op, grad)
    given = _by_channel(op, grad, others, "weight")
    space = range(3, len(grad.shape))
    per_group = (*grad.shape[:2], *[1] * len(grad.shape[2:]))
    rstd = rstd.view(per_group)
    normal = (_in_groups(op, x) - mean.view(per_group)) * rstd
    of_bias = grad.sum(space) if space else grad
    of_weight = (grad * normal).sum(space) if space else grad * normal
    scale = rstd * given["weight"] if "weight" in given else rstd
    count = grad.count([2, *space])
    shift = (of_bias * scale).sum([2]) / count
    slope = (of_weight * scale).sum([2]) / count
    gradients = (grad * scale - shift - normal * slope, of_weight.sum([0]), of_bias.sum([0]))
    return [term for term, wanted in zip(gradients, op.arg("output_mask"), strict=True) if wanted]


def _in_groups(op: AtenOp, x: Term) -> Term:
    """Returns an activation with its channels as (group, channel)."""
    rows, channels, *space = x.shape
    return x.view((rows, op.arg("group"), channels // op.arg("group"), *space))


def _by_channel(op: AtenOp, x: Term, operands: tuple[Term, ...], *names: str) -> dict[str, Term]:
    """Returns the operands that are present, shaped to broadcast against `x` in groups."""
    shape = (1, *x.shape[1:3], *[1] * len(x.shape[3:]))
    present = [name for name in names if name not in op.attributes]
    return {name: term.view(shape) for name, term in zip(present, operands, strict=False)}


def _trailing(op: Signature, shape: Shape) -> tuple[list[Label], ...]:
    """Returns the labels of the input, a weight and a statistic, for a norm over the last dims."""
    dims = dims_of(shape)
    count = len(op.args["normalized_shape"])
    return dims, dims[-count:], dims[:-count] + [()] * count


def _grouped(shape: Shape) -> tuple[list[Label], ...]:
    """Returns the labels of the input, a weight and a statistic, for group norm."""
    channels = ("group", "channel")
    return dims_of(shape, {1: channels}), [channels], [0, "group"]
