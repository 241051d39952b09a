"""Kernels of a model's own: a custom op is traced as one, and one that takes raw pointers is refused by name."""

import ctypes
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import Tensor

import shardir
from shardir import Mesh, ShardirError
from shardir.interop.private.adapters import adapter_named
from tests.gpu.hub_kernels import launch
from tests.gpu.test_device import Through, assert_as_eager, assert_distributed_as_eager, rows
from tests.launcher import on_processes
from tests.parity import assert_close, seeded, sgd

pytestmark = pytest.mark.gpu
rows_seen = []


@shardir.sharding_rule("ij->ij")
@torch.library.custom_op("on_gpu::triple", mutates_args=(), device_types="cuda")
def triple(x: Tensor, device: torch.device) -> Tensor:
    launch("triple", x)
    rows_seen.append(len(x))
    return x.to(device) * 3


@triple.register_fake
def _(x, device):
    assert x.is_cuda
    return torch.empty_like(x)


triple.register_autograd(lambda _, grad: (triple(grad, grad.device), None))


@shardir.sharding_rule("ij,ij->ij")
@torch.library.custom_op("on_gpu::sine_into", mutates_args=("out", "spare"), device_types="cuda")
def sine_into(x: Tensor, out: Tensor, spare: Tensor | None, *, shift: float = 0.0) -> None:
    """It fills a tensor that its caller has made, as the kernels of flash-attn and causal-conv1d do."""
    launch("sine_into", x, out)
    rows_seen.append(len(x))
    out.copy_((x + shift).sin())


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        sine_into(x, out := torch.empty_like(x), None)
        return out

    @staticmethod
    def backward(ctx, grad):
        sine_into(*ctx.saved_tensors, cosine := torch.empty_like(grad), None, shift=torch.pi / 2)
        return grad * cosine


@torch.library.custom_op("on_gpu::ranks", mutates_args=(), device_types="cpu")
def ranks(x: Tensor) -> Tensor:
    return torch.from_numpy(x.numpy().argsort(-1).argsort(-1))


ranks.register_fake(lambda x: torch.empty_like(x, dtype=torch.int64))


@pytest.mark.parametrize(
    "function", [lambda y: triple(y, y.device), Sine.apply], ids=["functional", "writing"]
)
def test_a_cuda_op_is_traced_and_split_by_its_rule(function):
    assert_as_eager(lambda: Through(function))
    step = shardir.parallelize(model := Through(function), rows(), Mesh(dp=2), optimizer=sgd(model))
    rows_seen.clear()
    step(rows())
    assert rows_seen == [4] * 4


def test_a_cpu_op_gets_its_tensors_on_the_host():
    assert_as_eager(lambda: Through(lambda y: y * ranks(y.detach().cpu()).to(y.device) / 8))


def test_custom_ops_run_op_by_op():
    assert_distributed_as_eager(
        lambda: Through(lambda y: Sine.apply(triple(y, y.device)) if y.sum() < 1e9 else y)
    )


def run_saved(text, state):
    step = shardir.Step(shardir.Program.parse(text), state=state)
    x = seeded(lambda: torch.randn(8, 8))
    assert_close(step(x), (x @ state["layer.weight"].T + state["layer.bias"]).sin().square().mean())


@pytest.mark.emulated_gpu
def test_a_saved_program_needs_only_the_ops_library():
    model = Through(Sine.apply)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    on_processes(run_saved, str(shardir.export(model.cuda(), rows(), Mesh(dp=2))), state)


@pytest.mark.parametrize(
    "name", ["adapted_aten.add_.Tensor", "adapted_on_gpu.absent.default", "on_gpu.ranks.default"]
)
def test_only_custom_ops_have_adapters(name):
    assert adapter_named(name) is None


class Squared(torch.autograd.Function):
    """Its kernels get nothing but addresses, as Liger's do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return multiply(x, x)

    @staticmethod
    def backward(ctx, grad):
        return 2 * multiply(*ctx.saved_tensors, grad.contiguous())


def multiply(left, right):
    out = torch.empty_like(left)
    launch("multiply", left, right, out)
    arrays = [
        np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr()))
        for x in (left, right, out)
    ]
    np.multiply(*arrays)
    return out


@pytest.mark.emulated_gpu
def test_a_kernel_with_raw_pointers_runs_op_by_op_on_real_memory(caplog):
    assert_distributed_as_eager(lambda: Through(Squared.apply))
    assert "op by op" in caplog.text and "needs a tensor's address" in caplog.text


TRITON = """
class JITFunction:
    __name__ = "_fused_forward_kernel"

    def run(self, *tensors):
        return eval("[tensor.data_ptr() for tensor in tensors]", {"tensors": tensors})
"""


def test_a_triton_kernel_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.mocked", triton := ModuleType("triton.mocked"))
    exec(TRITON, vars(triton))
    with pytest.raises(
        ShardirError, match="_fused_forward_kernel needs a tensor's address"
    ) as caught:
        shardir.parallelize(Through(triton.JITFunction().run), rows(), Mesh(dp=2))
    assert caught.value.where.startswith(sys.modules[Through.__module__].__file__)
