"""The main job on one device, from tracing to exported weights."""

from functools import partial

import pytest

from shardir import Mesh
from shardir.backend.compile import BACKENDS
from tests.gpu.cases import Decoder, tokens
from tests.gpu.scenarios import whole_job
from tests.models import llama
from tests.parity import assert_close, assert_parity, seeded
from tests.zoo import text

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", BACKENDS)
def test_parallelize_evaluate_and_resume_with_each_back_end(backend, device, tmp_path, caplog):
    whole_job(Mesh(dp=1), tmp_path, device=device, backend=backend)
    assert device == "cpu" or "without CUDA graphs" not in caplog.text


def test_parallelize_a_model_and_a_batch_that_are_on_the_device(device):
    def batch():
        return tuple(tensor.to(device) for tensor in tokens())

    assert_parity(lambda: Decoder().to(device), batch, Mesh(dp=1), device=device)


def test_parallelize_and_export_a_llama_on_simulated_ranks(device, tmp_path):
    step = assert_parity(partial(llama, True), text, Mesh(dp=2, tp=2), plan="megatron", zero=3, device=device)
    step.save_pretrained(tmp_path)
    exported, ids = type(llama()).from_pretrained(tmp_path), seeded(text)["input_ids"]
    assert_close(step.evaluate({"input_ids": ids}).logits, exported(ids).logits.detach(), atol=1e-4)
