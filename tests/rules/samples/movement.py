"""Views, slices and fills."""

import torch
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr

from shardir.dialects.dist.types import tensor_type
from tests.rules.samples.base import aten, call, ints, own, real, samples


@samples("view")
def views():
    for source, target in [
        ((3, 5, 2), (15, 2)),
        ((2, 12), (2, 3, 4)),
        ((12, 8), (16, 6)),
        ((1, 6, 1), (1, 3, 1, 2)),
        ((2, 3, 5), (3, 2, 5)),
        ((), (1, 1)),
        ((0, 3), (3, 0)),
    ]:
        yield call(aten.view, real(*source), target)


@samples("permute")
def permute():
    yield call(aten.permute, real(3, 5, 2), [2, 0, -2])


@samples("expand")
def expand():
    yield call(aten.expand, real(1, 5), [3, 6, 5])


BOUNDS = [(1, 18, 3), (6, 12, 1), (0, 18, 1), (1, 18, 1), (0, 18, 2), (6, 6, 1)]


@samples("slice")
def slices():
    return (call(aten.slice.Tensor, real(3, 18), 1, *bounds) for bounds in BOUNDS)


@samples("slice_backward")
def slice_backward():
    return (
        call(aten.slice_backward, real(3, len(range(*bounds))), [3, 18], -1, *bounds)
        for bounds in BOUNDS
    )


@samples("slice_scatter")
def slice_scatter():
    return (call(aten.slice_scatter, real(18, 3), real(len(range(*b)), 3), 0, *b) for b in BOUNDS)


@samples("cat")
def cat():
    yield call(aten.cat, [real(3, 12), real(3, 0), real(0), real(3, 6)], -1)
    yield call(aten.cat, [real(2, 5), ints(9, 3, 5)])


@samples("stack")
def stack():
    yield call(aten.stack, [real(3, 5), real(3, 5)], -2)
    yield call(aten.stack, [real(), real(), real()])


@samples("constant_pad_nd")
def constant_pad():
    yield call(aten.constant_pad_nd, real(3, 5, 2), [0, 0, 1, -1])
    yield call(aten.constant_pad_nd, real(3, 5), [0, 1], -100)


@samples("flip")
def flip():
    yield call(aten.flip, real(3, 5, 2), [-1])


@samples("roll")
def roll():
    yield call(aten.roll, real(3, 5), [2], [1])
    yield call(aten.roll, real(3, 5), [2])


@samples("tril", "triu")
def triangles(op):
    yield call(op, real(3, 4, 5), 1)


@samples("repeat")
def repeat():
    yield call(aten.repeat, real(3, 5), [2, 1, 3])
    yield call(aten.repeat, real(3, 5), [0, 1])


@samples("diagonal")
def diagonal():
    yield call(aten.diagonal, real(4, 3, 5), 1, 2, 0)


@samples("diagonal_backward")
def diagonal_backward():
    yield call(aten.diagonal_backward, real(3, 4), [4, 3, 5], 0, 0, 2)


@samples("unfold")
def unfold():
    yield call(aten.unfold, real(7, 3), 0, 3, 2)


@samples("unfold_backward")
def unfold_backward():
    yield call(aten.unfold_backward, real(3, 5, 3), [7, 5], 0, 3, 2)


@samples("view_as_real")
def view_as_real():
    yield call(aten.view_as_real, torch.randn(3, 5, dtype=torch.cdouble))


@samples("view_as_complex")
def view_as_complex():
    yield call(aten.view_as_complex, real(3, 5, 2))


@samples("full")
def full():
    yield own("full", [], torch.full((3, 6), 1.5), fill_value=1.5)


@samples("rand", "randn", "randint", "bernoulli", "uniform", "normal", "trunc_normal")
def random_fills(op):
    name = str(op).removeprefix("aten.")
    yield (
        own(name, [], ints(9, 3, 6), low=0, high=9)
        if name == "randint"
        else own(name, [], real(3, 6))
    )


@samples("constant")
def constant():
    yield own(
        "constant",
        [],
        torch.tensor([1, 2]),
        value=DenseIntOrFPElementsAttr.from_list(tensor_type((2,), "i64"), [1, 2]),
    )


@samples("arange")
def arange():
    for start, end, step in [(0, 6, 1), (20, 3, -3), (0.1, 0.7, 0.1)]:
        yield own("arange", [], torch.arange(start, end, step), start=start, end=end, step=step)
    yield own("arange", [], torch.arange(6.0), end=6)
