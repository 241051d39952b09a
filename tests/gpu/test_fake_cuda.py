"""What can be known of the CUDA path without a GPU: each kernel takes its arguments, and gives the declared type."""

import random

import pytest
import torch

import shardir
from shardir import Mesh
from tests.gpu.fake_cuda import run_on_fake_cuda
from tests.gpu.kernel_checks import DROPOUTS, dropout_program
from tests.masks import Masked, masked_batch, small_tiles
from tests.parity import adamw

DIFFER_BY_DEVICE = ["logsigmoid", "multilabel_soft_margin_loss", "embedding_bag", "batch_norm", "layer_norm"]
"""Their auxiliary results have other shapes or dtypes on CUDA."""

ZOO_RUNS = {
    "llama": ({"dp": 2, "tp": 2}, {"precision": "bf16", "zero": 3}),
    "qwen3": ({"cp": 2}, {"precision": "fp16"}),
    "gemma2": ({"dp": 3}, {"zero": 1}),
    "phi3": ({"pp": 2}, {"microbatches": 2}),
    "mixtral": ({"dp": 2}, {"precision": "bf16"}),
    "gpt2": ({"dp": 2, "pp": 2}, {"precision": "bf16", "microbatches": 2}),
    "neox": ({"tp": 2}, {"sequence_parallel": True, "precision": "bf16"}),
    "bert": ({"dp": 2}, {"precision": "bf16"}),
    "t5": ({"tp": 2}, {}),
    "vit": ({"dp": 2}, {"precision": "fp16"}),
    "resnet": ({"dp": 2}, {"precision": "bf16"}),
}
ATTENTION_KERNELS = {"llama": "flash", "gpt2": "flash", "bert": "efficient", "t5": "efficient"}


def compiled(program):
    return shardir.PassManager.parse("auto-parallel").run(program).module


def zoo():
    pytest.importorskip("transformers")
    from tests.zoo import ZOO

    return ZOO


@pytest.mark.parametrize("name", ZOO_RUNS)
def test_the_zoo(name):
    assert ZOO_RUNS.keys() <= zoo().keys()
    (make_model, make_batch), (sizes, options) = zoo()[name], ZOO_RUNS[name]
    model, mesh = make_model(), Mesh(**sizes)
    program = shardir.export(model, make_batch(), mesh, optimizer=adamw(model), plan="megatron", **options)
    kernels, _ = run_on_fake_cuda(compiled(program), rank=mesh.size - 1)
    assert "_fused_adamw_" in kernels and not any("cpu" in kernel for kernel in kernels)
    if name in ATTENTION_KERNELS:
        assert f"_scaled_dot_product_{ATTENTION_KERNELS[name]}_attention_backward" in kernels
        assert "_softmax" not in kernels


@pytest.mark.parametrize(
    ("case", "kernel"),
    list(zip(DROPOUTS, ["cudnn", "flash", "efficient", "efficient", None], strict=True)),
    ids=str,
)
def test_each_attention_kernel_with_dropout(case, kernel, monkeypatch):
    monkeypatch.setattr("shardir.backend.kernels.attention._capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: True)
    program = shardir.Program.parse(f"dist.mesh @m = <x = 2>\n{dropout_program(*case)}")
    kernels, _ = run_on_fake_cuda(compiled(program))
    expected = {f"_scaled_dot_product_{kernel}_attention{way}" for way in ("", "_backward")} if kernel else set()
    assert {name for name in kernels if "attention" in name} == expected


@pytest.mark.parametrize(
    ("mask", "kernels"),
    [("causal and dropout", {"flash"}), ("causal and padding", {"efficient"}), ("documents", {"efficient"})],
)
def test_a_ring_uses_fused_kernels(mask, kernels):
    model, options = Masked(mask), {"precision": "bf16", "context_parallel": "ring"}
    program = shardir.export(model, masked_batch(2, 63), Mesh(cp=2), optimizer=adamw(model), **options)
    with small_tiles():
        used, _ = run_on_fake_cuda(compiled(program))
    assert {name.split("_")[4] for name in used if "attention" in name} == kernels


def test_a_seeded_sample_of_torchs_operator_samples():
    from tests.gpu import fake_sweep  # importing op_db takes seconds, which collecting other tests should not pay

    names = [f"nn.functional.{name}" for name in DIFFER_BY_DEVICE] + random.Random(0).sample(sorted(fake_sweep.OPS), 30)
    assert list(fake_sweep.faults(names, count=2)) == []


@pytest.mark.slow
def test_all_of_torchs_operator_samples():
    from tests.gpu import fake_sweep

    assert list(fake_sweep.faults(sorted(fake_sweep.OPS), count=2)) == []
