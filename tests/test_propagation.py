"""Small programs send no more than a propagation that runs each op by its rule would.

That is how Shardy and Paddle work: an op takes its splits from its operands or from its result, and
whatever then does not fit is resharded.
"""

import random

import pytest
import torch

import shardir
from shardir import PassManager, Program
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import entry_of, mesh_of
from shardir.dialects.rules.assignment import Assignment, complete, splits_in
from shardir.passes.resharding import traffic
from shardir.passes.sharding.splits import merge
from tests.parity import assert_close
from tests.traffic import bytes_in

PLAIN = "tensor<16x16xf64>"
OPS = {
    "sin": (["aten.sin({0})"], lambda x, y: x.sin()),
    "add": (["aten.add({0}, {1})"], torch.add),
    "mm": (["aten.mm({0}, {1})"], torch.mm),
    "transpose": (["aten.permute({0}) {{dims = [1, 0]}}"], lambda x, y: x.T),
    "broadcast": (
        ["aten.amax({0}) {{dim = [0], keepdim = false}} : tensor<16xf64>", "aten.expand({2})"],
        lambda x, y: x.amax(0).expand(16, 16),
    ),
    "reshape": (
        [
            "aten.view({0}) : tensor<2x8x16xf64>",
            "aten.sin({2}) : tensor<2x8x16xf64>",
            "aten.view({2})",
        ],
        lambda x, y: x.sin(),
    ),
}


def random_type(rng):
    dims = [[], [], []]
    for axis in rng.sample("ab", 2):
        rng.choice(dims).append(axis)
    return f"!dist.tensor<16x16xf64, @m, [{', '.join('*'.join(dim) or '_' for dim in dims[:2])}]>"


def random_program(rng):
    """Returns a program's text, and a function that computes its results."""
    steps, lines, names = [], [], ["%x", "%y"]
    for _ in range(rng.randint(2, 6)):
        spelled, function = OPS[rng.choice(list(OPS))]
        operands = [rng.randrange(max(len(names) - 3, 0), len(names)) for _ in range(2)]
        for line in spelled:
            text = line.format(*(names[i] for i in operands), f"%v{len(lines) - 1}")
            lines.append(f"%v{len(lines)} = {text}" + ("" if " : " in text else f" : {PLAIN}"))
        names.append(f"%v{len(lines) - 1}")
        steps.append((function, operands))
    ends = [random_type(rng) for _ in range(2)]
    lines += [f"%r{i} = dist.reshard {names[-1 - i]} : {end}" for i, end in enumerate(ends)]
    text = (
        f"dist.mesh @m = <a = {rng.choice([2, 4])}, b = 2>\n"
        f"func.func @main(%x: {random_type(rng)}, %y: {random_type(rng)}) -> ({', '.join(ends)}) {{\n"
        + "\n".join([*lines, f"func.return %r0, %r1 : {', '.join(ends)}", "}"])
    )

    def compute(*values):
        for function, operands in steps:
            values = (*values, function(*(values[i] for i in operands)))
        return [values[-1], values[-2]]

    return text, compute


def by_rule(op, mesh, tensors):
    """Returns the op's assignment with the splits of some `tensors`, of which the first wins."""
    splits = merge(splits_in(op.rule, factors, layout) for factors, layout in tensors)
    return Assignment(op.rule, mesh, complete(op.rule, splits))


def bytes_of_a_peer(program, backwards):
    function, mesh = entry_of(program.module), mesh_of(program.module)
    *ops, first, second, _ = function.body.block.ops
    assert all(isinstance(op, AtenOp) for op in ops)
    own = {value: tensor_of(value).layout for value in function.args}
    needs = {(end.input, tensor_of(end.result).layout) for end in (first, second)}
    wanted = {end.input: tensor_of(end.result).layout for end in (first, second)}
    ways = {}
    for op in reversed(ops) if backwards else ():
        whole = Layout.replicated(mesh, tensor_of(op.results[0]).shape)
        ways[op] = by_rule(op, mesh, [(op.rule.results[0], wanted.get(op.results[0], whole))])
        wanted = dict(zip(op.operands, ways[op].operands, strict=True)) | wanted
    for op in ops:
        way = ways.get(op) or by_rule(
            op, mesh, zip(op.rule.operands, map(own.get, op.operands), strict=True)
        )
        needs.update(zip(op.operands, way.operands, strict=True))
        own[op.results[0]] = way.results[0]
    return 8 * sum(traffic(own[value], layout) for value, layout in needs)


@pytest.mark.sampled(count=12)
@pytest.mark.parametrize("seed", range(300))
def test_no_more_is_sent_than_by_rule(seed):
    text, _ = random_program(random.Random(seed))
    cleaned = PassManager(["dead-code"]).run(Program.parse(text))
    ours = bytes_in(PassManager(["auto-parallel"]).run(Program.parse(text)))
    assert ours <= min(bytes_of_a_peer(cleaned, backwards) for backwards in (False, True)), text


@pytest.mark.sampled(count=2)
@pytest.mark.parametrize("seed", range(60))
def test_random_programs_give_one_devices_results(seed):
    text, compute = random_program(random.Random(seed))
    inputs = tuple(torch.randn(2, 16, 16, dtype=torch.float64) / 4)
    results = shardir.Step(Program.parse(text))(inputs)
    assert_close(list(results), compute(*inputs), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("size", "ranks", "shapes", "axes"),
    [
        (64, 16, ["8x8", "2x4x8"], "a.0 = 2, a.1 = 4, a.2 = 2"),
        (48, 8, ["4x12", "48"], "a.0 = 4, a.1 = 2"),
        (48, 4, ["4x12", "48"], "a = 4"),
    ],
)
def test_reshapes_move_nothing(size, ranks, shapes, axes):
    lines = [
        f"%s{i} = aten.view(%v{i}) : tensor<{shape}xf32>\n%v{i + 1} = aten.sin(%s{i}) : tensor<{shape}xf32>"
        for i, shape in enumerate(shapes)
    ]
    result = f"tensor<{shapes[-1]}xf32>"
    text = (
        f"dist.mesh @m = <a = {ranks}>\n"
        f"func.func @main(%v0: !dist.tensor<{size}xf32, @m, [a]>) -> {result} {{\n"
        + "\n".join([*lines, f"func.return %v{len(shapes)} : {result}", "}"])
    )
    step, x = shardir.Step(Program.parse(text)), torch.randn(size)
    assert_close(step(x).flatten(), x.sin().sin())
    assert bytes_in(step.program) == 0 and mesh_of(step.program.module).notation == axes


def laid_out(shape, dims):
    return f"!dist.tensor<{shape}xf64, @m, [{dims}]>"


def run(arguments, lines, results, *inputs):
    """Runs a program on `a = 2, b = 2, c = 2`. Returns its results, and the elements it sends."""
    types = ", ".join(results.values())
    text = (
        f"dist.mesh @m = <a = 2, b = 2, c = 2>\nfunc.func @main({arguments}) -> ({types}) {{\n"
        + "\n".join([*lines, f"func.return {', '.join(results)} : {types}", "}"])
    )
    step = shardir.Step(Program.parse(text))
    return step(inputs), bytes_in(step.program) // 8


def test_one_index_leaves_other_dims_split():
    x, result = torch.randn(4, 6, dtype=torch.float64), "tensor<4x1xf64>"
    arguments = f"%x: {laid_out('4x6', 'a, _')}, %i: tensor<i64>"
    lines = [f"%y = aten.index_select(%x, %i) {{dim = 1}} : {result}"]
    y, sent = run(arguments, lines, {"%y": result}, x, torch.tensor(3))
    assert_close(y, x[:, 3:4])
    assert sent == 0


def test_slices_share_a_gather():
    x, whole = torch.randn(30, dtype=torch.float64), laid_out(10, "_")
    lines = [
        f"%s{i} = aten.slice(%x) {{dim = 0, start = {i}, end = {i + 10}, step = 1}} : tensor<10xf64>\n"
        f"%r{i} = dist.reshard %s{i} : {whole}"
        for i in (0, 10, 20)
    ]
    parts, sent = run(f"%x: {laid_out(30, 'a')}", lines, {f"%r{i}": whole for i in (0, 10, 20)}, x)
    assert_close(torch.cat(list(parts)), x)
    assert sent == 15


def test_rows_that_are_unbound_share_a_gather():
    x, row = torch.randn(2, 8, dtype=torch.float64), "tensor<8xf64>"
    lines = [
        f"%s{i} = aten.slice(%x) {{dim = 0, start = {i}, end = {i + 1}, step = 1}} : tensor<1x8xf64>\n"
        f"%r{i} = aten.view(%s{i}) : {row}"
        for i in range(2)
    ]
    rows, sent = run(f"%x: {laid_out('2x8', 'a, _')}", lines, {"%r0": row, "%r1": row}, x)
    assert_close(torch.stack(list(rows)), x)
    assert sent <= 8


@pytest.mark.parametrize("result", ["tensor<16x8xf64>", laid_out("16x8", "a, c*b")])
def test_a_product_of_misfits_moves_one_operand_once_and_scatters(result):
    x, w = torch.randn(24, 32, dtype=torch.float64).split(16)
    arguments = f"%x: {laid_out('16x32', 'a, b*c')}, %w: {laid_out('8x32', 'c*b, a')}"
    lines = [
        "%t = aten.permute(%w) {dims = [1, 0]} : tensor<32x8xf64>",
        f"%y = aten.mm(%x, %t) : {result}",
    ]
    y, sent = run(arguments, lines, {"%y": result}, x, w)
    assert_close(y, x @ w.T)
    assert sent == 64 + 48


def test_open_dims_cost_no_more_than_whole_ones():
    inputs = torch.randn(2, 16, 16, dtype=torch.float64)
    x, w, result = inputs[0, :, :4], inputs[1, :4], laid_out("16x16", "_, b*a")
    lines = ["%y = aten.mm(%x, %w) : tensor<16x16xf64>", f"%r = dist.reshard %y : {result}"]
    sent = {}
    for dim in "_?":
        arguments = f"%x: {laid_out('16x4', f'a*b, {dim}')}, %w: {laid_out('4x16', 'c, b*a')}"
        y, sent[dim] = run(arguments, lines, {"%r": result}, x, w)
        assert_close(y, x @ w)
    assert sent["?"] <= sent["_"]


def test_a_tensor_that_is_gathered_anyway_is_reduced_whole():
    x, whole = torch.randn(16, 16, dtype=torch.float64), laid_out("16x16", "_, _")
    lines = [
        "%s = aten.sum(%x) {dim = [1], keepdim = true} : tensor<16x1xf64>",
        f"%y = aten.mul(%x, %s) : {PLAIN}",
        f"%r = dist.reshard %y : {whole}",
    ]
    y, sent = run(f"%x: {laid_out('16x16', '_, a')}", lines, {"%r": whole}, x)
    assert_close(y, x * x.sum(1, keepdim=True))
    assert sent == 128
