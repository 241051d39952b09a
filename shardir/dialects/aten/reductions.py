"""Reductions. Those that are a sum, a maximum or a minimum may split the reduced dims, and give a
partial.
"""

from shardir.dialects.aten.labels import dims_of
from shardir.dialects.aten.op import define
from shardir.dialects.aten.pointwise import pointwise
from shardir.dialects.dist.layout import Reduction
from shardir.dialects.rules.rule import Linear, Rule, Signature


def reduction(op: Signature, reduce: Reduction | None = None, linear: Linear = ()) -> Rule:
    """Returns the rule of a reduction over `dim`. Without `reduce`, those dims stay whole."""
    dims = dims_of(op.inputs[0])
    # The shapes decide first, since to some ops an empty list means no dim, and not all.
    gone = set() if op.outputs[0] == op.inputs[0] else op.dims()
    if op.args.get("keepdim"):
        kept = [() if dim in gone else dim for dim in dims]
    else:
        kept = [dim for dim in dims if dim not in gone]
    return op.rule(([dims], [kept] * len(op.outputs)), reduce=reduce, linear=linear)


@define("sum.dim_IntList,default")
def sum_(op: Signature) -> Rule:
    return reduction(op, "sum", "all")


@define("nansum", "count_nonzero.dim_IntList,default")
@define("square_sum", own="(self: Tensor, dim: Optional[List[int]], keepdim: bool = ...) -> 1")
def sum_of_terms(op: Signature) -> Rule:
    return reduction(op, "sum")


@define("amax", "any.dims,dim,default")
def amax(op: Signature) -> Rule:
    return reduction(op, "max")


@define("amin", "all.dims,dim,default")
def amin(op: Signature) -> Rule:
    return reduction(op, "min")


@define("max.default,dim,other")
def max_(op: Signature) -> Rule:
    return _extremum(op, "max")


@define("min.default,dim,other")
def min_(op: Signature) -> Rule:
    return _extremum(op, "min")


@define(
    "argmax",
    "argmin",
    "aminmax",
    "prod.default,dim_int",
    "median.default,dim",
    "nanmedian.default,dim",
)
@define("kthvalue", "mode")
def of_whole_dims(op: Signature) -> Rule:
    return reduction(op)


def _extremum(op: Signature, reduce: Reduction) -> Rule:
    """Returns the rule of `max` or `min`, which with two operands are pointwise."""
    if len(op.inputs) == 2:
        return pointwise(op)
    returns_indices = len(op.outputs) != 1  # which cannot be combined across ranks
    return reduction(op, None if returns_indices else reduce)
