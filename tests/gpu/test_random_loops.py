"""Random programs around the step, on the GPU."""

import pytest
import torch

from tests.emulation import is_emulated
from tests.random_loops.programs import check
from tests.test_random_loops import on_two_hash_seeds

pytestmark = pytest.mark.gpu

QUICK = range(400, 403)
LONG = range(QUICK.stop, 430)


@pytest.mark.parametrize(
    "seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.slow) for seed in LONG)]
)
def test_simulated(seed, tmp_path, device):
    check(seed, tmp_path, device=device)


@pytest.mark.slow
def test_on_two_processes_with_different_hash_seeds(tmp_path, device):
    if device == "cuda" and not is_emulated() and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    on_two_hash_seeds(range(430, 436), tmp_path, device)
