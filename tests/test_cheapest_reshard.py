"""One-op programs send no more than the best of all ways to run the op, found by brute force."""

import itertools
import random

import pytest

from shardir import Mesh, PassManager, Program
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.collectives import CollectiveOp, RecvOp
from shardir.dialects.dist.dims import Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.notation import parse_layout
from shardir.dialects.dist.types import ITEM_SIZES, Tensor, tensor_type
from shardir.dialects.module import body_ops
from shardir.dialects.rules.assignment import Assignment
from shardir.passes.resharding import collectives_of, traffic
from shardir.passes.sharding.cheapest import cheapest_assignment

MESHES = [Mesh(tp=2), Mesh(tp=4), Mesh(dp=3), Mesh(dp=2, tp=2), Mesh(a=2, b=3)]
SIZES = {"i": (12, 48, 600), "j": (12, 24, 480), "k": (12, 36, 1200), "b": (12,)}
OPS = [
    ("mm", "", "ik kj ij"),
    ("bmm", "", "bik bkj bij"),
    ("add", "", "ij ij ij"),
    ("mul", "", "ijk k ijk"),
    ("relu", "", "ij ij"),
    ("to", "", "ij ij:bf16"),
    ("to", "", "ij:bf16 ij"),
    ("sum", "dim = [1], keepdim = false", "ijk ik"),
    ("amax", "dim = [0], keepdim = false", "ij j"),
    ("var", "dim = [1], correction = 1, keepdim = false", "ij i"),
    ("cumsum", "dim = 0", "ij ij"),
    ("permute", "dims = [1, 0]", "ij ji"),
    ("expand", "", "j ij"),
    ("embedding", "padding_idx = -1", "kj i:i64 ij"),
    ("_softmax", "dim = 1, half_to_float = false", "ij ij"),
]


def random_tensors(rng, mesh, terms):
    """Each axis splits some dim, is pending, or does neither."""
    sizes = {letter: rng.choice(choices) for letter, choices in SIZES.items()}
    for index, term in enumerate(terms):
        letters, _, dtype = term.partition(":")
        may_be_partial = dtype != "i64" and index < len(terms) - 1
        places = {
            axis: rng.choice([*letters, *letters, None, *["+"] * may_be_partial])
            for axis in mesh.axes
        }
        order = rng.sample(mesh.axes, len(mesh.axes))
        dims = [
            (Factor(sizes[letter], tuple(a for a in order if places[a] == letter)),)
            for letter in letters
        ]
        layout = Layout.of(mesh, dims, [axis for axis in order if places[axis] == "+"])
        yield Tensor(layout.shape, dtype or "f32", layout)


def one_op_program(name, attributes, operands, result, form):
    """The result's layout is `written` on the op, is that of a `reshard` after it, or is `open`."""
    wanted, plain = tensor_type(*result), tensor_type(result.shape, result.dtype)
    names = [f"%x{i}" for i in range(len(operands))]
    arguments = ", ".join(
        f"{x}: {tensor_type(*tensor)}" for x, tensor in zip(names, operands, strict=True)
    )
    returned = plain if form == "open" else wanted
    lines = [
        f"%y = aten.{name}({', '.join(names)}) {{{attributes}}} : {wanted if form == 'written' else plain}"
    ]
    lines += [f"%z = dist.reshard %y : {wanted}"] * (form == "reshard")
    lines += [f"func.return {'%z' if form == 'reshard' else '%y'} : {returned}"]
    body = "\n".join(lines)
    return f"dist.mesh @m = {result.layout.mesh}\nfunc.func @main({arguments}) -> {returned} {{\n{body}\n}}"


def every_assignment(rule, mesh, axes, pending):
    """Only `pending` axes pass through as sums. Padding a shard with zeros to make one would repeat all the work."""
    places = [
        None,
        *(factor for factor in range(len(rule.sizes)) if factor not in rule.whole),
        *rule.linear,
    ]
    for order, picks in itertools.product(
        itertools.permutations(axes), itertools.product(places, repeat=len(axes))
    ):
        placed = list(zip(order, picks, strict=True))
        splits = [
            (Factor(size, tuple(a for a, at in placed if at == f)),)
            for f, size in enumerate(rule.sizes)
        ]
        carried = tuple((a, at) for a, at in placed if at in rule.linear and a in pending)
        yield Assignment(rule, mesh, tuple(splits), carried)


def bytes_of(way, operands, result):
    moves = [
        (tensor.layout, needed, tensor.dtype)
        for tensor, needed in zip(operands, way.operands, strict=True)
    ]
    moves.append((way.results[0], result.layout or way.results[0].with_partial(()), result.dtype))
    return sum(traffic(source, target) * ITEM_SIZES[dtype] for source, target, dtype in moves)


def collectives(program):
    found = (
        op
        for op in body_ops(program.module)
        if isinstance(op, CollectiveOp) and not isinstance(op, RecvOp)
    )
    return [
        (step, op.changes[0][0].dtype) for op in found for step in collectives_of(op) if step.axes
    ]


def rule_of(program):
    return next(op.rule for op in body_ops(program.module) if isinstance(op, AtenOp))


@pytest.mark.parametrize("form", ["written", "reshard", "open"])
@pytest.mark.parametrize("name, attributes, terms", OPS, ids=[f"{op[0]} {op[2]}" for op in OPS])
def test_no_way_sends_less(name, attributes, terms, form):
    rng = random.Random(f"{name} {terms} {form}")
    for mesh in MESHES * 4:
        *operands, result = random_tensors(rng, mesh, terms.split())
        text = one_op_program(name, attributes, operands, result, form)
        program, axes = Program.parse(text), mesh.axes
        rule = rule_of(program)
        if form == "open":  # splitting it further would only leave the cost to the caller
            result = result._replace(layout=None)
            axes = [
                axis
                for axis in axes
                if any(axis not in tensor.layout.replica_axes for tensor in operands)
            ]
        pending = {axis for tensor in operands for axis in tensor.layout.partial}
        least = min(
            bytes_of(way, operands, result) for way in every_assignment(rule, mesh, axes, pending)
        )
        assert (
            bytes_of(cheapest_assignment(rule, tuple(operands), (result,)), operands, result)
            <= least
        ), text
        PassManager(["auto-parallel"]).run(program)
        assert (
            sum(step.traffic * ITEM_SIZES[dtype] for step, dtype in collectives(program)) <= least
        ), text


@pytest.mark.parametrize("form", ["written", "reshard"])
@pytest.mark.parametrize("axis", ["tp", "dp"])
def test_a_row_parallel_product_takes_one_reduce_scatter(axis, form):
    shapes = {
        (512, 4096): f"[_, {axis}]",
        (4096, 1024): f"[{axis}, _]",
        (512, 1024): f"[{axis}, _]",
    }
    x, w, y = (
        Tensor(shape, "f32", parse_layout(text, Mesh(**{axis: 2}), shape))
        for shape, text in shapes.items()
    )
    program = PassManager(["auto-parallel"]).run(
        Program.parse(one_op_program("mm", "", [x, w], y, form))
    )
    assert [(step.kind.name, step.traffic) for step, _ in collectives(program)] == [
        ("dist.reduce_scatter", 256 * 1024)
    ]
