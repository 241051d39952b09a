"""Reductions, scans, sorting and linear algebra."""

import math

import torch

from tests.rules.samples.base import aten, bools, call, ints, own, real, samples, unit


@samples("sum")
def sums():
    yield call(aten.sum.dim_IntList, real(3, 5, 6), [0, -1], True)
    yield call(aten.sum.dim_IntList, bools(3, 5), [1])
    yield call(aten.sum.dim_IntList, real(3, 5) * 3, [1], dtype=torch.int64)
    yield call(aten.sum.default, real(3, 1))
    yield call(aten.sum.default, real())


@samples("square_sum")
def square_sum():
    x = real(3, 5).float()
    yield own("square_sum", [x], x.square().sum())


@samples("nansum")
def nansum():
    yield call(aten.nansum, real(3, 5).log(), [1])


@samples("count_nonzero")
def count_nonzero():
    yield call(aten.count_nonzero.dim_IntList, ints(2, 3, 5), [0])
    yield call(aten.count_nonzero.default, ints(2, 3, 5))


@samples("amax", "amin")
def extremes(op):
    yield call(op, real(3, 5), [1], True)
    yield call(op, ints(-1, 3, 5, low=-9))


@samples("any", "all")
def truth(op):
    yield call(op.dim, torch.eye(5, 3) != (op == aten.all), 1)
    yield call(op.dims, bools(3, 5), [])
    yield call(op.default, real(3))


@samples("max", "min")
def extremes_with_indices(op):
    yield call(op.default, real(3, 5))
    yield call(op.dim, real(3, 5), 1)
    yield call(op.other, real(3, 5), real(5))


@samples("argmax", "argmin")
def places(op):
    yield call(op, real(3, 5), 1, True)
    yield call(op, real(3, 5))


@samples("aminmax")
def aminmax():
    yield call(aten.aminmax, real(3, 5), dim=0)


@samples("prod")
def prod():
    yield call(aten.prod.dim_int, real(3, 5), 1)


@samples("median", "nanmedian")
def median(op):
    yield call(op.dim, real(3, 5), 1)
    yield call(op.default, real(3, 5))


@samples("kthvalue", "topk")
def ranked(op):
    yield call(op, real(3, 5), 2)
    yield call(op, real(3, 5), 2, 0)


@samples("mode", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "sort", "glu")
def along_a_dim(op):
    yield call(op, real(3, 6, 2), 1)


@samples("glu_backward")
def glu_backward():
    yield call(aten.glu_backward, real(5, 3), real(5, 6), 1)


@samples("var", "var_mean", "std")
def variances(op):
    yield call(op.correction, real(3, 5, 2) + 100, [1])
    yield call(op.correction, real(3, 5), correction=0, keepdim=True)


@samples("logsumexp")
def logsumexp():
    yield call(aten.logsumexp, real(3, 5).index_fill(0, torch.tensor(1), -math.inf), [1])


@samples("linalg_vector_norm")
def vector_norm():
    return (
        call(aten.linalg_vector_norm, real(3, 5), order, [1])
        for order in (2, 1, 0, -1.5, math.inf, -math.inf)
    )


@samples("_fft_r2c", "_fft_c2c", "_fft_c2r")
def fft(op):
    x = real(3, 6) if op == aten._fft_r2c else torch.randn(3, 6, dtype=torch.cdouble)
    yield call(op, x, [1], 0, 10 if op == aten._fft_c2r else True)


@samples("bucketize")
def bucketize():
    yield call(aten.bucketize.Tensor, real(3, 5), real(4).sort().values)


@samples(
    "linalg_cholesky_ex",
    "linalg_inv_ex",
    "linalg_matrix_exp",
    "_linalg_det",
    "_linalg_slogdet",
    "linalg_qr",
)
@samples("cholesky", "cholesky_inverse", "_linalg_eigh", "_linalg_svd", "linalg_lu_factor_ex")
def matrices(op):
    x = real(3, 3, 3)
    yield call(op, x @ x.mT + torch.eye(3))


@samples("linalg_solve_triangular", "cholesky_solve")
def solvers(op):
    yield call(op, (unit(3, 1, 2, 2) + 1).tril(), (unit(5, 2, 2) + 1).tril(), upper=False)


@samples("_cdist_forward")
def distances():
    yield call(aten._cdist_forward, real(3, 5, 2), real(6, 2), 2.0, None)


@samples("_cdist_backward")
def distances_backward():
    x, y = real(3, 5, 2), real(3, 6, 2)
    yield call(aten._cdist_backward, real(3, 5, 6), x, y, 3.0, torch.cdist(x, y, 3.0))


@samples("searchsorted")
def searchsorted():
    yield call(aten.searchsorted.Tensor, real(3, 4).sort().values, real(3, 5))
    yield call(
        aten.searchsorted.Tensor, boundaries := real(4), real(3, 5), sorter=boundaries.argsort()
    )
