"""Tests with the mark `gpu` run on a card, or on the emulator. `emulated_gpu` narrows that."""

import os

import pytest
import torch

from tests.emulation import is_emulated, obstacle

ON_CPU = bool(os.environ.get("SHARDIR_GPU_TESTS_ON_CPU"))
"""Under `scripts/gpu-check --cpu`, the tests that take `device` run on the CPU."""


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not torch.cuda.is_available() and not (ON_CPU and "device" in item.fixturenames):
        pytest.skip(
            f"no GPU, and {obstacle() or 'the emulator is off; turn it on with -p tests.emulated_gpu'}"
        )
    if item.get_closest_marker("emulated_gpu") and not is_emulated():
        pytest.skip("needs the emulated GPU")


@pytest.fixture
def device():
    return "cpu" if ON_CPU else "cuda"


@pytest.fixture
def counting_syncs():
    """The emulator's counter of host syncs: `with counting_syncs() as syncs`."""
    if not is_emulated():
        pytest.skip("needs the emulated GPU")
    from tests.emulated_gpu import counting_syncs

    return counting_syncs
