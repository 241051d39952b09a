"""Random programs around the step give what they give in eager PyTorch. `tests/random_loops` draws them."""

import os
import subprocess
import sys

import pytest

from tests.parity import ROOT, finish, free_port
from tests.random_loops.programs import check

QUICK = range(4)
LONG = range(QUICK.stop, 300)


@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.slow) for seed in LONG)])
def test_simulated(seed, tmp_path):
    check(seed, tmp_path)


def on_two_hash_seeds(seeds, folder, device="cpu"):
    """The ranks are new interpreters, since forked ones would share a hash seed."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.random_loops", str(seeds.start), str(seeds.stop)]
    command += [f"--folder={folder}", f"--device={device}"]
    piped = dict(cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    own = [{"RANK": rank, "LOCAL_RANK": rank, "PYTHONHASHSEED": rank} for rank in "01"]
    with open(folder / "rank1.log", "w") as log:  # a second pipe would fill up while the first is read
        first = subprocess.Popen(command, env=os.environ | shared | own[0], **piped)
        second = subprocess.Popen(command, env=os.environ | shared | own[1], **piped | {"stdout": log})
    try:
        assert "0 of the programs failed" in finish(first, timeout=300 + 60 * len(seeds))
        assert second.wait(60) == 0, (folder / "rank1.log").read_text()
    finally:
        first.kill()
        second.kill()


@pytest.mark.parametrize("seeds", [range(300, 302), pytest.param(range(302, 330), marks=pytest.mark.slow)], ids=repr)
def test_on_two_processes_with_different_hash_seeds(seeds, tmp_path):
    on_two_hash_seeds(seeds, tmp_path)
