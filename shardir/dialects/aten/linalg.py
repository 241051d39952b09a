"""Factorisations, solvers and distances, which split by their batch dims."""

from shardir.dialects.aten.labels import dims_of
from shardir.dialects.aten.op import define
from shardir.dialects.dist.layout import Shape
from shardir.dialects.rules.rule import Label, Rule, Signature


@define(
    "linalg_cholesky_ex",
    "linalg_inv_ex",
    "linalg_matrix_exp",
    "_linalg_det",
    "_linalg_slogdet",
    "linalg_qr",
)
@define("cholesky", "cholesky_inverse", "_linalg_eigh", "_linalg_svd", "linalg_lu_factor_ex")
def of_matrices(op: Signature) -> Rule:
    """Splits the batch dims.

    A result that an argument switches off is empty, and then nothing can be split.
    """
    batch = op.inputs[0][:-2]

    def labels(shape: Shape) -> list[Label]:
        lead = dims_of(batch) if shape[: len(batch)] == batch else []
        return lead + [None] * (len(shape) - len(lead))

    return op.rule(([labels(op.inputs[0])], [labels(shape) for shape in op.outputs]))


@define("linalg_solve_triangular", "cholesky_solve")
def solve(op: Signature) -> Rule:
    return op.rule("...__,...__->...__")


@define("_cdist_forward")
def distances(op: Signature) -> Rule:
    return op.rule("...pm,...rm->...pr")


@define("_cdist_backward")
def distances_backward(op: Signature) -> Rule:
    if len({shape[:-2] for shape in op.inputs}) > 1:
        return op.replicated()
    return op.rule("...pr,...pm,...rm,...pr->...pm", reduce="sum", whole="m", linear=[[0]])
