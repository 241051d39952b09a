"""Reductions made of sums. Their expansions reduce a split dim in place of gathering it."""

import math

from shardir.dialects.aten.formulas import Term, formula
from shardir.dialects.aten.op import AtenOp, define
from shardir.dialects.aten.reductions import reduction
from shardir.dialects.rules.rule import Rule, Signature
from shardir.dialects.sizes import maximum


@define(
    "logsumexp", "linalg_vector_norm", "var.correction", "var_mean.correction", "std.correction"
)
def statistic(op: Signature) -> Rule:
    return reduction(op)


@define("histc")
def histogram(op: Signature) -> Rule:
    # Equal bounds stand for the range of the data, which no shard knows.
    if op.args.get("min", 0) == op.args.get("max", 0):
        return op.replicated()
    return op.rule("...->_", reduce="sum")


@formula("var", "var_mean", "std")
def expand_variance(op: AtenOp, x: Term) -> list[Term]:
    dims = op.signature.dims()
    correction = op.arg("correction")
    mean = x.mean(dims)
    centred = x - mean
    freedom = maximum(x.count(dims) - (1 if correction is None else correction), 0)
    variance = (centred * centred).sum(dims) / freedom
    if op.name == "aten.std":
        return [variance.apply("sqrt")]
    return [variance, mean][: len(op.results)]  # only `var_mean` has the second


@formula("logsumexp")
def expand_logsumexp(op: AtenOp, x: Term) -> Term:
    dims = op.signature.dims()
    peak = x.reduce("amax", dims)
    peak = peak.masked_fill(peak.apply("isinf", dtype="i1"), 0)  # inf - inf would be NaN
    return (x - peak).apply("exp").sum(dims).apply("log") + peak


@formula("linalg_vector_norm", when=lambda op: op.arg("ord") != 0)
def expand_norm(op: AtenOp, x: Term) -> Term:
    dims = op.signature.dims()
    order = op.arg("ord", 2)
    size = x.to(op.signature.output_dtypes[0]).widened().apply("abs")
    if math.isinf(order):
        return size.reduce("amax" if order > 0 else "amin", dims)
    return size.apply("pow", exponent=order).sum(dims).apply("pow", exponent=1 / order)
