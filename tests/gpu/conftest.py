import os

import pytest
import torch


@pytest.fixture
def device():
    """A test that takes this also runs under `scripts/gpu-check --cpu`."""
    if os.environ.get("SHARDIR_GPU_TESTS_ON_CPU"):
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return "cuda"
