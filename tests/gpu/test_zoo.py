"""The zoo on the device, each model with other options, beside eager PyTorch on the same device."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from shardir import Mesh
from tests.gpu.declared_types import checking_results
from tests.parity import adamw, assert_parity

pytest.importorskip("transformers")
from tests.zoo import ZOO

pytestmark = pytest.mark.gpu

RUNS = {
    "llama": ({"dp": 2, "tp": 2}, {"precision": "bf16", "zero": 3}),
    "qwen3": ({"cp": 2}, {"precision": "fp16"}),
    "gemma2": ({"dp": 3}, {"zero": 1}),
    "phi3": ({"pp": 2}, {"microbatches": 2}),
    "mixtral": ({"dp": 2}, {}),
    "gpt2": ({"dp": 2, "pp": 2}, {"precision": "bf16", "microbatches": 2}),
    "neox": ({"tp": 2}, {"sequence_parallel": True, "precision": "bf16"}),
    "bert": ({"dp": 2}, {"precision": "bf16"}),
    "t5": ({"tp": 2}, {}),
    "vit": ({"dp": 2}, {"precision": "bf16"}),
    "resnet": ({"dp": 2}, {"precision": "bf16"}),
}
BESIDE_FP32 = {"rtol": 2e-2, "atol": 4e-3}
"""The reference trains in fp32, whatever the step's precision."""


@pytest.mark.parametrize("name", RUNS)
def test_the_zoo(name, device):
    make_model, make_batch = ZOO[name]
    sizes, options = RUNS[name]

    def model():
        """Without dropout, whose masks on a card depend on the kernel that draws them."""
        return make_model().train(name == "resnet").to(device)

    def batch():
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), make_batch())

    options = options | {
        "plan": "megatron",
        "loss": lambda model, batch: model(**batch).loss.float(),
    }
    tolerances = BESIDE_FP32 if "precision" in options else {}
    with checking_results():
        assert_parity(model, batch, Mesh(**sizes), 2, adamw, device=device, **options, **tolerances)
