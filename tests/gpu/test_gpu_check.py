"""scripts/gpu-check without a card, so that it works on the day that a GPU is at hand."""

import re
import subprocess
import sys

import pytest

from tests.emulation import obstacle
from tests.parity import ROOT


def gpu_check(*arguments):
    """The exit code, and the result on each line of the table."""
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/gpu-check", *arguments], capture_output=True
    )
    print(output := done.stdout.decode(), done.stderr.decode())
    return done.returncode, dict(
        re.findall(r"^\| (.+?) +\| (.+?) +\| +\d+ \|$", output, re.MULTILINE)
    )


@pytest.mark.slow
def test_a_line_that_runs_and_one_that_needs_a_gpu():
    lines = {"2 ranks zero 3": "1 passed", "ranks on one gpu are refused": "1 not run"}
    assert gpu_check("--cpu", "-k", "test_2_ranks_zero_3 or test_ranks_on_one_gpu") == (0, lines)


@pytest.mark.slow
@pytest.mark.skipif(obstacle() is not None, reason=obstacle() or "")
def test_every_line_on_the_emulator():
    code, lines = gpu_check("--emulated")
    assert code == 0 and lines["a restart on two nodes"] == "1 passed" and "benchmark" in lines
