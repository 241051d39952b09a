"""Ops that move, repeat or drop elements within dims."""

from shardir.dialects.aten.labels import along, dims_of
from shardir.dialects.aten.op import define
from shardir.dialects.dist.layout import Shape
from shardir.dialects.rules.rule import Label, Rule, Signature


@define("flip", "roll")
def flip(op: Signature) -> Rule:
    return along(op, op.dims("dims"), "all")


@define("tril", "triu")
def triangle(op: Signature) -> Rule:
    return op.rule("...__->...__", linear="all")


@define("repeat")
def repeat(op: Signature) -> Rule:
    """Sees each dim of the result as `(copy, dim)`, so that each copy is split as the dim is."""
    added = len(op.outputs[0]) - len(op.inputs[0])
    dims = [None if count == 0 else dim for dim, count in enumerate(op.args["repeats"][added:])]
    copies = [None if dim is None else (f"copy {dim}", dim) for dim in dims]
    return op.rule(([dims], [[None] * added + copies]), linear="all")


@define("diagonal", view=True)
def diagonal(op: Signature) -> Rule:
    matrices, diagonals = _diagonal(op, op.inputs[0])
    return op.rule(([matrices], [diagonals]), linear="all")


@define("diagonal_backward", shape_arg="input_sizes")
def diagonal_backward(op: Signature) -> Rule:
    matrices, diagonals = _diagonal(op, op.outputs[0])
    return op.rule(([diagonals], [matrices]), linear="all")


@define("unfold", view=True)
def unfold(op: Signature) -> Rule:
    return along(op, [op.dim("dimension"), len(op.inputs[0])], "all")


@define("unfold_backward", shape_arg="input_sizes")
def unfold_backward(op: Signature) -> Rule:
    rank = len(op.outputs[0])
    return along(op, [op.dim(rank=rank), rank], "all")


@define("view_as_real", view=True)
def view_as_real(op: Signature) -> Rule:
    return op.rule("...->..._")


@define("view_as_complex", view=True)
def view_as_complex(op: Signature) -> Rule:
    return op.rule("..._->...")


def _diagonal(op: Signature, shape: Shape) -> tuple[list[Label], list[Label]]:
    """Returns the labels of matrices of `shape`, and of their diagonals."""
    rows = op.dim("dim1", 0, len(shape))
    columns = op.dim("dim2", 1, len(shape))
    matrices = dims_of(shape, {rows: None, columns: None})
    return matrices, [*(dim for dim in matrices if dim is not None), None]
