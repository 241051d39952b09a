"""Quantized weights, low-bit optimizers and fp8 on a GPU, where the libraries take other paths."""

from functools import partial

import pytest
import torch

for library in ("bitsandbytes", "torchao", "kernels", "peft", "trl"):
    pytest.importorskip(library)

import shardir  # noqa: E402
from shardir import Mesh  # noqa: E402
from shardir.eager.live.tensor import ref_of  # noqa: E402
from tests import quantized, test_fp8, test_low_bit_optimizers  # noqa: E402
from tests.emulation import is_emulated  # noqa: E402
from tests.gpu.hub_kernels import mocked_hub  # noqa: E402
from tests.gpu.test_trainers import on_one_gpu  # noqa: E402
from tests.parity import Eager, assert_close, seeded  # noqa: E402
from tests.test_quantized import stock_qlora  # noqa: E402

pytestmark = pytest.mark.gpu

SPLITS = [(Mesh(dp=2), dict(zero=3)), (Mesh(tp=2), dict(plan="megatron"))]


def assert_trains_as_on_one_gpu(make, make_batch, rtol):
    """The step's model stays on the host, so that shardir moves it."""
    for mesh, options in SPLITS:
        model, stock = seeded(make), seeded(make)
        for layer in stock.modules():
            if hasattr(getattr(layer, "weight", None), "SCB"):  # `Module.to` leaves these behind
                layer.weight = layer.weight.to("cuda")
        stock.to("cuda")
        eager = Eager(stock, quantized.sgd(stock))
        optimizer = quantized.sgd(model)
        step = shardir.parallelize(
            model, make_batch(), mesh, optimizer=optimizer, device="cuda", **options
        )
        for turn in range(3):
            batch = seeded(make_batch, turn).cuda()
            assert_close(step(batch), eager(batch), rtol=rtol)
        assert all(parameter.is_cuda for parameter in model.parameters())


@pytest.mark.parametrize("kind", ["nested", "int8", "torchao int8"])
def test_quantized_weights(kind):
    assert_trains_as_on_one_gpu(partial(quantized.Blocks, kind), quantized.rows, rtol=1e-3)


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_fp8_products_of_any_number_of_rows(recipe):
    if not is_emulated() and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    make = partial(test_fp8.converted, recipe)
    assert_trains_as_on_one_gpu(make, lambda: test_fp8.rows()[:3, :5], rtol=5e-3)


@pytest.mark.parametrize("name", ["AdamW8bit", "torchao AdamW8bit"])
def test_optimizers(name, tmp_path):
    test_low_bit_optimizers.check(name, test_low_bit_optimizers.SPLITS["tp"], tmp_path, "cuda")


@pytest.mark.parametrize("name", ["AdamW8bit", "torchao AdamW8bit"])
def test_optimizers_with_their_state_on_the_host(name, tmp_path):
    split = Mesh(dp=2), dict(zero=3, offload=["optimizer", "weights"])
    model, optimizer = test_low_bit_optimizers.check(name, split, tmp_path, "cuda")
    slots = optimizer.state[model.wide]
    codes = slots["state1"] if "state1" in slots else slots["exp_avg"].codes
    assert ref_of(codes).storage.best.is_on_host


def test_qlora(tmp_path):
    with on_one_gpu(), mocked_hub():
        quantized.check_qlora(tmp_path, stock_qlora(tmp_path, use_cpu=False), use_cpu=False)
