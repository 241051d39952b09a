"""Files from stock torch-mlir that have dynamic dims, `prims` ops or numbers taken from tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch_mlir import fx

import shardir
from shardir import Mesh, ShardirError
from shardir.dialects.dist.symbols import guards_of, symbols_of
from shardir.frontend.torch_dialect import import_torch_mlir
from shardir.passes.planning.given import annotate
from tests.parity import assert_close, seeded
from tests.rules.programs import Function

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
prims = torch.ops.prims


def step_of(text, **layouts):
    """Compiled for two ranks, saved, and loaded again."""
    module = import_torch_mlir(str(text).encode(), "model.mlir", Mesh(dp=2))
    annotate(module, layouts)
    program = shardir.Program(module)
    shardir.PassManager.parse("auto-parallel").run(program)
    return shardir.Step(shardir.Program.parse(str(program))), module


def exported(function, *example, dynamic=True, **options):
    dims = tuple(dict.fromkeys(range(x.dim()), Dim.AUTO) for x in example)
    program = torch.export.export(
        Function(function), example, dynamic_shapes={"inputs": dims} if dynamic else None
    )
    return fx.export_and_import(program, **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm, self.positions = nn.Linear(8, 24), nn.LayerNorm(8), nn.Embedding(40, 8)

    def forward(self, x, mask):
        rows, length, _ = x.shape
        x = self.norm(x + self.positions(torch.arange(length)))
        q, k, v = self.qkv(x).view(rows, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        weights = (q @ k.transpose(-1, -2) + mask[:, None, None, :]).softmax(-1)
        y = (weights @ v).transpose(1, 2).reshape(rows, length, 8)
        return y[:, 1:] - y[:, :-1], y.mean((0, 1))


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize(
    "options",
    [{}, {"import_symbolic_shape_expressions": True}, {"output_type": "torch"}],
    ids=["raw", "bound", "torch"],
)
def test_a_saved_program_runs_at_any_size(options):
    model, dims = seeded(Block), {0: Dim("rows"), 1: Dim("length", min=3, max=40)}
    file = fx.export_and_import(
        model, torch.randn(4, 6, 8), torch.randn(4, 6), dynamic_shapes=(dims, dims), **options
    )
    step, module = step_of(file, arg0="[dp, _, _]")
    assert len(symbols_of(module)) == 2
    assert not guards_of(module)
    for rows, length in [(4, 6), (7, 3), (1, 40), (8, 8)]:
        batch = torch.randn(rows, length, 8), torch.randn(rows, length)
        assert_close(tuple(step(batch)), model(*batch))
    with pytest.raises(ShardirError, match="shape"):
        step((torch.randn(4, 6, 8), torch.randn(4, 5)))


CASES = {
    "a sum of sizes": (
        lambda x, y, z: torch.cat([x, y]) * z,
        [(2, 3), (4, 3), (6, 3)],
        [(1, 5), (8, 5), (9, 5)],
    ),
    "a multiple": (lambda x: x.view(x.shape[0], -1, 4).sum(1), [(3, 8)], [(5, 20)]),
    "a clamped slice": (lambda x: x[:, :50] * 2, [(3, 8)], [(2, 70)]),
    "the smaller size": (lambda x: x.diagonal() + 1, [(3, 8)], [(9, 2)]),
    "images": (lambda x: F.max_pool2d(x, 3, 2).flatten(1), [(2, 3, 9, 11)], [(3, 2, 4, 16)]),
}


@pytest.mark.parametrize("name", CASES)
def test_relations_between_sizes_are_found(name):
    function, *sizes = CASES[name]
    batches = [tuple(torch.randn(shape) for shape in shapes) for shapes in sizes]
    step, _ = step_of(exported(function, *batches[0]), arg0=f"[dp{', _' * (len(sizes[0][0]) - 1)}]")
    for batch in batches:
        assert_close(step(batch), function(*batch))


def test_prims_ops():
    def function(x):
        counted = prims.iota(
            5, start=2, step=3, dtype=torch.int64, device=x.device, requires_grad=False
        )
        spread = prims.broadcast_in_dim(prims.sum(x, [0, 2]), [5, 3], [1])
        reduced = prims.var(x, [1], 1), prims.prod(x, [0, 2]), prims.amax(x, [2])
        moved = (
            prims.transpose(prims.rev(x, [1]), [2, 0, 1]),
            prims.collapse(x, 1, 2),
            prims.split_dim(x, 2, 2),
        )
        return (
            prims.div(counted, -counted.flip(0)),
            spread,
            *reduced,
            *moved,
            prims.sqrt(prims.mul(x, x)),
        )

    x = torch.randn(5, 3, 4)
    file = exported(function, x, dynamic=False, decomposition_table={})
    assert str(file).count("prims.") >= 10
    assert_close(tuple(step_of(file, arg0="[dp, _, _]")[0]((x,))), function(x))


def test_numbers_from_tensors():
    def function(x, count, gain):
        n, g = count.item(), gain.item()
        return x * n + g, x.clamp(max=g), torch.full((x.shape[0],), n * 2), n - x.shape[1]

    step, _ = step_of(
        exported(function, torch.randn(3, 4), torch.tensor(3), torch.tensor(0.5)), arg0="[dp, _]"
    )
    batch = torch.randn(5, 2), torch.tensor(-7), torch.tensor(1.25)
    assert_close(tuple(step(batch)), tuple(map(torch.as_tensor, function(*batch))))


T, N = "!torch.vtensor<[?],f32>", "!torch.vtensor<[],si64>"


def file_of(*lines):
    body = "\n".join(("%zero = torch.constant.int 0", "%none = torch.constant.none", *lines))
    return f"func.func @main(%x: {T}, %n: {N}) -> {T} {{\n{body}\nreturn %y : {T}\n}}"


def first(count):
    return (
        "%one = torch.constant.int 1\n"
        f"%y = torch.aten.slice.Tensor %x, %zero, %zero, {count}, %one"
        f" : {T}, !torch.int, !torch.int, !torch.int, !torch.int -> {T}"
    )


def test_sizes_that_pass_through_tensors():
    """`torch.jit.trace` writes `x[: len(x) // 2]` so."""
    text = file_of(
        f"%size = torch.aten.size.int %x, %zero : {T}, !torch.int -> !torch.int",
        f"%boxed = torch.prim.NumToTensor.Scalar %size : !torch.int -> {N}",
        f"%two = torch.vtensor.literal(dense<2> : tensor<si64>) : {N}",
        f"%halved = torch.aten.floor_divide %boxed, %two : {N}, {N} -> {N}",
        f"%half = torch.aten.Int.Tensor %halved : {N} -> !torch.int",
        first("%half"),
    )
    x = torch.randn(7)
    assert_close(step_of(text, arg0="[dp]")[0]((x, torch.tensor(0))), x[:3])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            [f"%k = torch.aten.Int.Tensor %n : {N} -> !torch.int", first("%k")],
            "cannot take 'end' from a tensor's data",
        ),
        (
            [f"%y = torch.aten.masked_select %x, %x : {T}, {T} -> {T}"],
            "depends on its operands' values",
        ),
        ([f"%y = torch.aten.mm %x, %x : {T}, {T} -> {T}"], "model.mlir:4:.*do not fit aten.mm"),
    ],
    ids=["a size from data", "a shape from data", "no size fits"],
)
def test_refusals(lines, message):
    with pytest.raises(ShardirError, match=message):
        step_of(file_of(*lines))
