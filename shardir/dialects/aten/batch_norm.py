"""Batch norm. In training its statistics are those of the whole batch, so a split batch takes the
expansion.
"""

from dataclasses import replace

from shardir.dialects.aten.formulas import Term, formula
from shardir.dialects.aten.labels import dims_of
from shardir.dialects.aten.op import AtenOp, define
from shardir.dialects.dist.layout import Shape
from shardir.dialects.rules.rule import Label, Rule, Signature
from shardir.dialects.sizes import maximum

_TRAINING = ("_native_batch_norm_legit_functional", "_native_batch_norm_legit", "native_batch_norm")


@define(
    "_native_batch_norm_legit_functional", "_native_batch_norm_legit.no_stats", "native_batch_norm"
)
@define("_native_batch_norm_legit_no_training")
def batch_norm(op: Signature) -> Rule:
    rule = op.rule((_labels(op.inputs, op.inputs[0]), _labels(op.outputs, op.inputs[0])))
    if op.args.get("training"):
        return rule
    # The statistics lack the batch's dims, yet in evaluation they do not depend on them.
    return replace(rule, whole=rule.whole - set(rule.names.values()))


@define("native_batch_norm_backward")
def batch_norm_backward(op: Signature) -> Rule:
    x = op.inputs[1]
    whole = [dim for dim in dims_of(x) if dim != 1] if op.args["train"] else []
    spec = _labels(op.inputs, x), _labels(op.outputs, x)
    return op.rule(spec, reduce="sum", whole=whole, linear=[[0]])


@formula(*_TRAINING, when=lambda op: op.arg("training"))
def expand_batch_norm(op: AtenOp, x: Term, *others: Term) -> list[Term]:
    given = _per_channel(op, x, others, "weight", "bias", "running_mean", "running_var")
    dims = _batch_dims(x)
    momentum = op.arg("momentum")
    mean = x.mean(dims)
    centred = x - mean
    variance = (centred * centred).mean(dims)
    rstd = (variance + op.arg("eps")).apply("rsqrt")
    y = centred * (rstd * given["weight"] if "weight" in given else rstd)
    results = [y + given["bias"] if "bias" in given else y, mean, rstd]
    if len(op.results) > len(results):  # the functional form also returns the running statistics
        unbiased = x.count(dims) / maximum(x.count(dims) - 1, 1)
        results.append(given["running_mean"] * (1 - momentum) + mean * momentum)
        results.append(given["running_var"] * (1 - momentum) + variance * (momentum * unbiased))
    return results


@formula("native_batch_norm_backward", when=lambda op: op.arg("train"))
def expand_batch_norm_backward(op: AtenOp, grad: Term, x: Term, *others: Term) -> list[Term]:
    given = _per_channel(
        op, x, others, "weight", "running_mean", "running_var", "save_mean", "save_invstd"
    )
    dims = _batch_dims(x)
    rstd = given["save_invstd"]
    normal = (x - given["save_mean"]) * rstd
    of_bias = grad.sum(dims)
    of_weight = (grad * normal).sum(dims)
    scale = rstd * given["weight"] if "weight" in given else rstd
    of_input = (grad - of_bias / x.count(dims) - normal * (of_weight / x.count(dims))) * scale
    gradients = (of_input, of_weight, of_bias)
    return [term for term, wanted in zip(gradients, op.arg("output_mask"), strict=True) if wanted]


def _labels(shapes: tuple[Shape, ...], x: Shape) -> list[list[Label]]:
    """Returns the labels of tensors that are activations like `x`, or vectors by channel."""

    def labels(shape: Shape) -> list[Label]:
        if len(shape) > 1:
            return dims_of(x)
        return [1] if shape == x[1:2] else [None]  # in evaluation, saved statistics may be empty

    return [labels(shape) for shape in shapes]


def _batch_dims(x: Term) -> list[int]:
    return [0, *range(2, len(x.shape))]


def _per_channel(op: AtenOp, x: Term, operands: tuple[Term, ...], *names: str) -> dict[str, Term]:
    """Returns the operands that are present, shaped to broadcast against `x`."""
    shape = (1, x.shape[1], *[1] * len(x.shape[2:]))
    present = [name for name in names if name not in op.attributes]
    return {name: term.view(shape) for name, term in zip(present, operands, strict=False)}
