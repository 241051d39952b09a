"""Embeddings, gathers and scatters."""

import torch

from tests.rules.samples.base import aten, bools, call, ints, real, samples


@samples("embedding")
def embedding():
    yield call(aten.embedding, real(6, 3), ints(6, 5, 2), 4)
    yield call(aten.embedding, real(3, 2), ints(3).int())


@samples("embedding_dense_backward")
def embedding_backward():
    for padding, scaled in [(-1, False), (1, False), (4, True)]:
        yield call(aten.embedding_dense_backward, real(5, 3, 2), ints(6, 5, 3), 6, padding, scaled)


@samples("gather")
def gather():
    yield call(aten.gather, real(3, 6), 1, ints(6, 3, 5))
    yield call(aten.gather, real(6, 5, 2), 0, ints(6, 3, 4, 2))
    yield call(aten.gather, bools(3, 6), 1, ints(6, 3, 5))


@samples("index_select")
def index_select():
    yield call(aten.index_select, real(3, 6, 2), 1, ints(6, 5))
    yield call(aten.index_select, real(6), 0, ints(6))
    yield call(aten.index_select, real(4, 6, 2), 1, ints(6))


def advanced_indices():
    """Adjacent, apart and single, with broadcasting and indices that count from the end."""
    yield real(2, 6, 3, 2), [None, ints(6, 5, 1, low=-6), ints(3, 2)]
    yield real(6, 2, 3), [ints(6, 5), None, ints(3, low=-3)]
    yield real(6, 3), [ints(6, low=-6)]


@samples("index")
def index():
    yield from (call(aten.index.Tensor, x, indices) for x, indices in advanced_indices())
    yield call(aten.index.Tensor, real(3, 5), [torch.tensor([True, False, True])])


def and_onto_zeros(op, x, *args, **kwargs):
    yield call(op, x, *args, **kwargs)
    sample = call(op, torch.zeros_like(x), *args, **kwargs)
    yield sample._replace(args=sample.args | {"onto_zeros": True})


@samples("index_put")
def index_put():
    for x, indices in advanced_indices():
        yield from and_onto_zeros(
            aten.index_put, x, indices, real(*aten.index.Tensor(x, indices).shape), True
        )
    yield from and_onto_zeros(aten.index_put, real(6, 3), [ints(6, 5)], real(1), True)
    yield call(aten.index_put, real(3, 6), [None, torch.randperm(6)[:4]], real(4))
    yield call(aten.index_put, real(3, 5), [bools(3, 5)], real())


@samples("scatter_add")
def scatter_add():
    yield from and_onto_zeros(aten.scatter_add, real(3, 6), 1, ints(6, 3, 5), real(3, 5))
    yield from and_onto_zeros(aten.scatter_add, real(6, 4), 0, ints(6, 5, 3), real(5, 3))
    yield from and_onto_zeros(aten.scatter_add, real(6, 3), 0, ints(6, 2, 3), real(5, 3))


@samples("index_add")
def index_add():
    yield from and_onto_zeros(aten.index_add, real(3, 6, 2), 1, ints(6, 5), real(3, 5, 2), alpha=2)


@samples("scatter")
def scatter():
    index = real(3, 6).argsort(1)[:, :2]
    yield call(aten.scatter.src, real(3, 6), 1, index, real(3, 5))
    yield call(aten.scatter.value, real(3, 6), 1, index, 1.5)
    yield call(aten.scatter.reduce, real(3, 6), 1, index, real(3, 2), reduce="multiply")


@samples("scatter_reduce")
def scatter_reduce():
    yield call(
        aten.scatter_reduce.two,
        real(3, 6),
        1,
        ints(6, 3, 5),
        real(3, 5),
        "mean",
        include_self=False,
    )


@samples("index_copy")
def index_copy():
    yield call(aten.index_copy, real(3, 6), 1, torch.tensor([4, 1]), real(3, 2))


@samples("index_fill")
def index_fill():
    yield call(aten.index_fill.int_Scalar, real(3, 6), 1, torch.tensor([4, 1]), 2.0)
    yield call(aten.index_fill.int_Tensor, real(3, 6), 0, torch.tensor([1]), real())


@samples("index_reduce")
def index_reduce():
    yield call(aten.index_reduce, real(3, 6), 1, ints(6, 5), real(3, 5), "amax")
