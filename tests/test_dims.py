"""The algebra of dims, against plain lists of indices."""

import itertools
import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Factor
from shardir.dialects.dist.mesh import Axis, Mesh, grid
from shardir.dialects.dist.notation import parse_layout
from shardir.dialects.sizes import Symbol, evaluate

AXES = (Axis("a", 2), Axis("b", 3), Axis("c", 4), Axis("one", 1))
seeded = settings(max_examples=300, derandomize=True, deadline=None)


@st.composite
def dims(draw, axes=AXES, sizes=(1, 2, 3, 4, 5, 6, 8, 12)):
    sizes = draw(st.lists(st.sampled_from(sizes), min_size=1, max_size=3))
    homes = {axis: draw(st.integers(-1, len(sizes) - 1)) for axis in draw(st.permutations(axes))}
    return tuple(
        Factor(size, tuple(a for a in homes if homes[a] == i)) for i, size in enumerate(sizes)
    )


def chunked(dim, coords):
    indices = torch.arange(algebra.size_of(dim)).view([factor.size for factor in dim])
    for i, factor in enumerate(dim):
        for axis in factor.axes:
            chunks = indices.chunk(axis.size, i)
            indices = (
                chunks[coords[axis.name]]
                if coords[axis.name] < len(chunks)
                else indices.narrow(i, 0, 0)
            )
    return indices.flatten().tolist()


def held(dim, coords):
    return list(itertools.chain(*algebra.runs(dim, coords)))


@seeded
@given(dims())
def test_canonical_form_keeps_the_indices_that_torch_chunk_gives(dim):
    canonical = algebra.canonical(dim)
    assert algebra.canonical(canonical) == canonical
    assert all(held(canonical, coords) == chunked(dim, coords) for coords in grid(AXES))


@seeded
@given(dims(AXES[:2]), dims(AXES[2:]))
def test_cut_undoes_join(major, minor):
    joined = algebra.join((major, minor))
    parts = algebra.cut(joined, (algebra.size_of(major), algebra.size_of(minor)))
    if math.prod(f.size >= math.prod(a.size for a in f.axes) for f in major + minor):
        assert parts is not None
    assert parts is None or algebra.join(parts) == joined


@seeded
@given(dims(), st.sets(st.sampled_from(AXES)))
def test_contains_promises_a_local_slice(dim, gathered):
    inner = algebra.canonical(dim)
    outer = algebra.without(inner, frozenset(gathered))
    assert gathered.isdisjoint(algebra.axes_of(outer))
    if algebra.contains(outer, inner):
        assert all(set(held(inner, coords)) <= set(held(outer, coords)) for coords in grid(AXES))


B, S = Symbol("B", 4), Symbol("S", 6)
SYMBOLIC = (1, 2, 3, 4, B, S, 2 * B, S + 1, 6 * S)
values = st.fixed_dictionaries({"B": st.integers(1, 5), "S": st.integers(1, 3)})


def evaluated(dim, values):
    return tuple(Factor(evaluate(size, values), axes) for size, axes in dim)


@seeded
@given(dims(sizes=SYMBOLIC), st.sets(st.sampled_from(AXES)), values)
def test_what_holds_for_symbols_holds_at_every_size(dim, gathered, values):
    inner = algebra.canonical(dim)
    outer = algebra.without(inner, frozenset(gathered))
    assert algebra.canonical(inner) == inner
    for coords in grid(AXES):
        indices = held(evaluated(dim, values), coords)
        assert held(evaluated(inner, values), coords) == indices
        assert evaluate(algebra.local_size(inner, coords), values) == len(indices)
        if run := algebra.single_run(inner, coords):
            assert list(range(*evaluate((run.start, run.stop), values))) == indices
        if algebra.contains(outer, inner):
            assert set(indices) <= set(held(evaluated(outer, values), coords))


@seeded
@given(dims(AXES[:2], SYMBOLIC[3:]), dims(AXES[2:], SYMBOLIC[3:]))
def test_cut_undoes_join_with_symbols(major, minor):
    major, minor = algebra.canonical(major), algebra.canonical(minor)
    parts = algebra.cut(
        algebra.join((major, minor)), (algebra.size_of(major), algebra.size_of(minor))
    )
    assert parts is not None
    assert algebra.join(parts) == algebra.join((major, minor))


def test_spellings_of_one_layout_are_equal():
    mesh = Mesh(dp=2, tp=2, one=1)
    for size, spelling, canonical in [
        (128, "[(4:dp, 32)]", "[dp]"),
        (64, "[(2:dp, 32:tp)]", "[dp*tp]"),
        (8, "[(1, 8:one*tp)]", "[tp]"),
        (576, "[(3:tp, 3, 64)]", "[(3:tp, 192)]"),
        (2304, "[(3, 12:tp, 64)]", "[(3, 768:tp)]"),
    ]:
        assert str(parse_layout(spelling, mesh, (size,))) == canonical


def test_axes_nest():
    layout = parse_layout("[a*b]", mesh := Mesh(a=2, b=2), (10,))
    assert [layout.local_shape(mesh.coords(rank)) for rank in range(4)] == [(3,), (2,), (3,), (2,)]
