"""Files that stock torch-mlir writes."""

import io
from functools import cache

import pytest
import torch
from torch import nn
from torch_mlir import fx

import shardir
from shardir import Mesh, ShardirError
from shardir.frontend.torch_dialect import import_torch_mlir
from tests.frontend.models import ops_of
from tests.parity import assert_close, seeded

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(3, 1)
        self.register_buffer("mask", torch.tensor([True, False, True]))

    def forward(self, x):
        left, right = self.norm(self.first(x)).chunk(2, -1)
        return self.last(
            torch.where(self.mask, left.softmax(-1), right / 2).transpose(0, 1)
        ), 1 - x[[1, 0]].sum()


@cache
def exported(output_type, dtype):
    model, x = seeded(Model).to(dtype), torch.randn(2, 5, 4, dtype=dtype)
    return fx.export_and_import(model, x, output_type=output_type), x, model(x)


def bytecode(module):
    module.operation.write_bytecode(file := io.BytesIO())
    return file.getvalue()


FORMS = {
    "custom": lambda module: str(module).encode(),
    "generic": lambda module: module.operation.get_asm(
        print_generic_op_form=True, enable_debug_info=True
    ).encode(),
    "bytecode": bytecode,
}


@pytest.mark.sampled(count=4)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("output_type", "dtype"),
    [("raw", torch.float32), ("torch", torch.float32), ("raw", torch.bfloat16)],
)
def test_runs_with_its_embedded_weights(output_type, dtype, form):
    module, x, expected = exported(output_type, dtype)
    text = str(shardir.Program(import_torch_mlir(FORMS[form](module), "model.mlir", Mesh(tp=2))))
    step = shardir.Step(program := shardir.Program.parse(text))
    assert len(ops_of(program, "dist.state")) == 5
    assert_close(tuple(step(x)), expected, rtol=2e-4 if dtype == torch.float32 else 2e-2)


T = "!torch.vtensor<[4],f32>"


def function(line, type_=T):
    return f"func.func @main(%x: {type_}) -> {type_} {{\n  %y = {line}\n  return %y : {type_}\n}}".encode()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (function(f"torch.aten.relu %z : {T} -> {T}"), "model.mlir:2:.*undeclared"),
        (
            function(f"torch.aten.relu %x : {T} -> {T}").replace(b"[4]", b"*"),
            "model.mlir:1:.*a rank",
        ),
        (
            function(f'torch.operator "torch.aten.relu_"(%x) : ({T}) -> {T}'),
            "model.mlir:2:.*writes to its arguments",
        ),
        (
            function(f'torch.operator "torch.aten.mm"(%x) : ({T}) -> {T}'),
            "model.mlir:2:.*takes 2 operands",
        ),
        (
            function(f'torch.operator "os.system"(%x) : ({T}) -> {T}'),
            "model.mlir:2:.*not supported",
        ),
        (
            function(f"torch.vtensor.literal(dense_resource<__elided__> : tensor<4xf32>) : {T}"),
            "lacks the data",
        ),
        (b"module attributes {a = " + b"[" * 100_000, "nesting is too deep"),
        (b"ML\xefR\x0dtruncated", "model.mlir:1:1"),
        (b"module {}", "expected one function"),
    ],
    ids=range(9),
)
def test_bad_files(data, message):
    with pytest.raises(ShardirError, match=message):
        import_torch_mlir(data, "model.mlir", Mesh(tp=2))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
@pytest.mark.parametrize(
    "compute",
    [
        torch.fmod,
        torch.remainder,
        torch.floor_divide,
        torch.div,
        lambda x, y: (x > y).sum() + x.sign() * 0.5,
    ],
    ids=["fmod", "remainder", "floor_divide", "div", "mixed"],
)
def test_decompositions_keep_their_declared_dtypes(compute, dtype):
    x, y = (
        torch.tensor([7, -7, 2**24 + 1, 9], dtype=dtype),
        torch.tensor([2, 2, 4, -5], dtype=dtype),
    )
    module = fx.export_and_import(Calls(compute), x, y, output_type="torch")
    step = shardir.Step(
        shardir.Program(import_torch_mlir(str(module).encode(), "model.mlir", Mesh(dp=2)))
    )
    torch.testing.assert_close(step(x, y), compute(x, y), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("op", "source", "result", "values", "expected"),
    [
        (
            "mul.Tensor",
            "si8",
            "si32",
            torch.tensor([100, -100], dtype=torch.int8),
            torch.tensor([10_000] * 2).int(),
        ),
        (
            "add.Tensor",
            "f32",
            "bf16",
            torch.tensor([1.5, 3.0]),
            torch.tensor([3.0, 6.0]).bfloat16(),
        ),
    ],
)
def test_an_op_computes_in_its_declared_dtype(op, source, result, values, expected):
    x, y = (f"!torch.vtensor<[2],{dtype}>" for dtype in (source, result))
    alpha = (", %one", ", !torch.int") if op == "add.Tensor" else ("", "")
    text = f"""func.func @main(%x: {x}) -> {y} {{
      %one = torch.constant.int 1
      %y = torch.aten.{op} %x, %x{alpha[0]} : {x}, {x}{alpha[1]} -> {y}
      return %y : {y}
    }}"""
    step = shardir.Step(shardir.Program(import_torch_mlir(text.encode(), "model.mlir", Mesh(dp=2))))
    torch.testing.assert_close(step(values), expected, rtol=0, atol=0)
