"""Scans, sorts, searches and transforms: ops that need the whole of some dims."""

from shardir.dialects.aten.labels import along
from shardir.dialects.aten.op import define
from shardir.dialects.rules.rule import Rule, Signature


@define("cumsum")
def cumsum(op: Signature) -> Rule:
    return along(op, [op.dim()], "all")


@define(
    "cumprod",
    "cummax",
    "cummin",
    "logcumsumexp",
    "sort.default,stable",
    "topk",
    "glu",
    "glu_backward",
)
def scan(op: Signature) -> Rule:
    return along(op, [op.dim(default=-1)])


@define("_fft_r2c", "_fft_c2c", "_fft_c2r")
def fft(op: Signature) -> Rule:
    return along(op, op.dims())


@define("bucketize.Tensor")
def bucketize(op: Signature) -> Rule:
    return op.rule("...,_->...")


@define("searchsorted.Tensor")
def searchsorted(op: Signature) -> Rule:
    if len(op.inputs[0]) == 1:
        return op.rule("_,...,_->..." if len(op.inputs) == 3 else "_,...->...")
    return along(op, [len(op.inputs[0]) - 1])
