"""Softmax and its kin. Their expansions reduce a split dim in place of gathering it."""

import math

from shardir.dialects.aten.formulas import Term, formula
from shardir.dialects.aten.op import AtenOp, define
from shardir.dialects.rules.rule import Rule, Signature


@define("_softmax", "_safe_softmax", "_log_softmax")
def softmax(op: Signature) -> Rule:
    return op.rule(_alike(op), whole=[op.dim()])


@define("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(op: Signature) -> Rule:
    return op.rule(_alike(op), whole=[op.dim()], linear=[[0]])


@formula("_softmax", "_safe_softmax", "_log_softmax")
def expand_softmax(op: AtenOp, x: Term) -> Term:
    dims = [op.signature.dim()]
    if op.name == "aten._safe_softmax":
        x = x.to(op.signature.output_dtypes[0]).widened()
    peak = x.reduce("amax", dims)
    shifted = x - peak
    powers = shifted.apply("exp")
    total = powers.sum(dims)
    if op.name == "aten._log_softmax":
        return shifted - total.apply("log")
    result = powers / total
    if op.name == "aten._safe_softmax":  # a row that is all masked gives zeros, and not NaN
        return result.masked_fill(peak.apply("eq", -math.inf, dtype="i1"), 0)
    return result


@formula("_softmax_backward_data")
def expand_softmax_backward(op: AtenOp, grad: Term, output: Term) -> Term:
    return output * (grad - (grad * output).sum([op.signature.dim()]))


@formula("_log_softmax_backward_data")
def expand_log_softmax_backward(op: AtenOp, grad: Term, output: Term) -> Term:
    return grad - output.apply("exp") * grad.sum([op.signature.dim()])


def _alike(op: Signature) -> tuple[list[range], list[range]]:
    """Returns the labels of an op whose tensors all have the same dims."""
    dims = range(len(op.inputs[0]))
    return [dims] * len(op.inputs), [dims]
