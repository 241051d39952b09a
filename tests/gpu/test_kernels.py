"""What differs between the CPU's kernels and CUDA's. Each test runs on both, so its body is tested without a GPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardir import Mesh
from shardir.backend.collectives.packing import FlatBuffer
from tests.gpu.kernel_checks import DROPOUT_KERNELS, DROPOUTS, check_dropout, counting_launches
from tests.masks import Masked, masked_batch, small_tiles
from tests.parity import assert_parity, parallel_step

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@on_each_device
@pytest.mark.parametrize("case", DROPOUTS, ids=str)
def test_attention_with_dropout(case, device):
    with counting_launches() as launches:
        check_dropout(case, device)
    if launches is not None and device == "cuda":
        assert {name.split()[0] for name in launches} == {DROPOUT_KERNELS[DROPOUTS.index(case)]} - {
            None
        }


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.real_gpu])]
)
@pytest.mark.parametrize("case", DROPOUTS[:3], ids=str)
def test_attention_with_dropout_in_a_cuda_graph(case, device, caplog):
    check_dropout(case, device, backend="cudagraphs")
    assert ("without CUDA graphs" in caplog.text) == (device == "cpu")


@on_each_device
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("mask", ["window", "causal and padding", "documents"])
def test_attention_in_tiles_and_rings(mask, ranks, device):
    options = {"steps": 1, "context_parallel": "ring", "device": device}
    with small_tiles():
        assert_parity(
            lambda: Masked(mask),
            lambda: masked_batch(2, 14 if device == "cpu" else 62),
            Mesh(cp=ranks),
            **options,
        )


class Bags(nn.Module):
    """Kernels that hand their backward an auxiliary result, whose shape differs by device."""

    def __init__(self, mode):
        super().__init__()
        self.bags, self.norm = nn.EmbeddingBag(11, 6, mode=mode), nn.BatchNorm1d(6).eval()
        self.scale = nn.Parameter(torch.rand(5)) if mode == "sum" else None

    def forward(self, ids, labels):
        weights = None if self.scale is None else self.scale.expand(len(ids), -1)
        x = self.norm(self.bags(ids, per_sample_weights=weights))
        return F.multilabel_soft_margin_loss(x, labels) - F.logsigmoid(x).mean()


@on_each_device
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_auxiliary_results(mode, device):
    def batch():
        return torch.randint(11, (4, 5)), torch.randint(2, (4, 6)).float()

    assert_parity(lambda: Bags(mode), batch, Mesh(dp=2), steps=2, device=device)


@on_each_device
@pytest.mark.parametrize("zero", [0, 1])
@pytest.mark.parametrize("ranks", [2, 3])
def test_gradients_in_a_bucket_are_aligned(ranks, zero, device, monkeypatch):
    def model():
        return nn.Sequential(nn.Linear(5, 6), nn.Linear(6, 14), nn.Linear(14, 6))

    def views(bucket, buffer, original=FlatBuffer.views):
        offsets.extend(
            view.storage_offset() * view.element_size() for view in original(bucket, buffer)
        )
        return original(bucket, buffer)

    offsets, options = (
        [],
        {"loss": lambda model, x: model(x).square().mean(), "zero": zero, "device": device},
    )
    monkeypatch.setattr(FlatBuffer, "views", views)
    assert_parity(model, lambda: torch.randn(6, 5), Mesh(dp=ranks), steps=1, **options)
    parallel_step(model, lambda: torch.randn(6, 5), Mesh(dp=ranks), precision="bf16", **options)(
        torch.randn(6, 5)
    )
    assert len(set(offsets)) > 3 and not any(offset % 16 for offset in offsets)
