"""Models that torchao has converted to float8 training."""

from functools import partial

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import body_ops
from shardir.options.cluster import PRESETS
from shardir.passes.cost import op_seconds
from shardir.passes.unfolding import unfold_stacks
from tests.launcher import on_processes
from tests.parity import assert_parity, parallel_step, sgd
from tests.quantized import Blocks, in_fp8
from tests.test_quantized import checked_step


class Mlp(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width, bias=False)
        )

    def forward(self, x):
        return (x + self.layers(x)).square().mean()


def converted(recipe="tensorwise", **changes):
    return in_fp8(Mlp(), recipe, **changes)


def rows():
    """The first row is the largest, so a scale that another rank took alone would be wrong."""
    return torch.randn(4, 8, 32) * torch.tensor([3.0, 1, 1, 1]).view(4, 1, 1)


SPLITS = {
    "zero3": (Mesh(dp=2), dict(zero=3)),
    "tp": (Mesh(tp=2), dict(plan="megatron", sequence_parallel=True)),
    "uneven": (Mesh(dp=3, tp=3), dict(plan="megatron", zero=3)),
    "pp": (Mesh(pp=2), {}),
    "cp": (Mesh(cp=2), {}),
}


@pytest.mark.sampled(count=2, keep=["tensorwise-zero3"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_scales_are_those_of_one_device(recipe, split):
    mesh, options = SPLITS[split]
    # With scales by row, torchao's products are in bf16, and so are their partial sums.
    tolerances = {} if recipe == "tensorwise" else dict(rtol=2e-3, atol=1e-3)
    step = assert_parity(partial(converted, recipe), rows, mesh, 2, **options, **tolerances)
    ops = list(body_ops(step.program.module))
    assert any(op.name == "aten._scaled_mm" for op in ops)
    assert not any(op.name == "aten.call" for op in ops)
    if split == "zero3":
        gathered = [tensor_of(x) for op in ops if op.name == "dist.all_gather" for x in op.results]
        weights = [each for each in gathered if sorted(each.shape) == [32, 64]]
        assert weights and all(each.dtype.startswith("f8") for each in weights)


class Deep(Mlp):
    def __init__(self, depth=6):
        super().__init__()
        self.layers = nn.ModuleList(Mlp().layers for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()


def deep(recipe="tensorwise", depth=6):
    return in_fp8(Deep(depth), recipe)


def test_weights_share_the_reduction_of_their_scales_and_are_prefetched():
    step = parallel_step(partial(deep, depth=2), rows, Mesh(dp=2), zero=3)
    ops = list(body_ops(step.program.module))
    reductions = [op for op in ops if op.name == "dist.all_reduce"]
    maxima = [len(op.operands) for op in reductions if op.operands[0].owner.name == "aten.max"]
    assert maxima == [5] + [1] * 7  # four weights and the batch; then three inputs, four gradients
    gathers = [op for op in ops if op.name == "dist.all_gather"]
    in_eight_bits = [op for op in gathers if tensor_of(op.results[0]).dtype.startswith("f8")]
    assert in_eight_bits[-1].is_async


@pytest.mark.slow
@pytest.mark.parametrize("large_bytes", [0, unfold_stacks.LARGE_BYTES])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize(
    "options", [{}, dict(recompute="layers.*"), dict(offload=["weights", "activations"])]
)
def test_a_stack_of_layers(options, recipe, large_bytes, monkeypatch):
    monkeypatch.setattr(unfold_stacks, "LARGE_BYTES", large_bytes)
    tolerances = {} if recipe == "tensorwise" else dict(rtol=2e-3, atol=1e-3)
    assert_parity(partial(deep, recipe), rows, Mesh(dp=2), 2, zero=3, **options, **tolerances)


def check_on_processes():
    assert_parity(converted, rows, Mesh(dp=2), 2, zero=3)
    checked_step(partial(Blocks, "torchao fp8"), Mesh(dp=2), zero=3)


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_fp8_travels_between_processes(shared_memory):
    on_processes(check_on_processes, env={"SHARDIR_SHARED_MEMORY": shared_memory})


def test_an_h100_multiplies_fp8_twice_as_fast():
    def seconds(convert, name):
        with shardir.lazy_init():
            model = convert(Mlp(4096).bfloat16())
        batch = torch.empty(8192, 4096, dtype=torch.bfloat16)
        program = shardir.export(model, batch, Mesh(dp=1), optimizer=sgd(model))
        products = [op for op in body_ops(program.module) if op.name == name]
        return sum(op_seconds(op, PRESETS["h100"]) for op in products)

    in_bf16 = seconds(lambda model: model, "aten.mm")
    ratio = in_bf16 / seconds(partial(in_fp8, recipe="tensorwise"), "aten._scaled_mm")
    assert ratio == pytest.approx(2, rel=0.05)


def test_what_cannot_work_is_refused():
    with pytest.raises(ShardirError, match="enable_fsdp_float8_all_gather=False"):
        shardir.distribute(converted(enable_fsdp_float8_all_gather=True), Mesh(dp=2))
    with pytest.raises(ShardirError, match="microbatches would change the answer"):
        parallel_step(converted, rows, Mesh(dp=1), microbatches=2)
