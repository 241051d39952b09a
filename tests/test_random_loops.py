"""Random programs around the step give what they give in eager PyTorch. `tests/random_loops` draws them."""

import pytest

from tests.launcher import on_hash_seeds
from tests.random_loops.programs import check

QUICK = range(4)
LONG = range(QUICK.stop, 300)


@pytest.mark.parametrize(
    "seed", [*QUICK, *(pytest.param(seed, marks=pytest.mark.slow) for seed in LONG)]
)
def test_simulated(seed, tmp_path):
    check(seed, tmp_path)


def on_two_hash_seeds(seeds, folder, device="cpu"):
    arguments = [seeds.start, seeds.stop, f"--folder={folder}", f"--device={device}"]
    output = on_hash_seeds("tests.random_loops", *arguments, timeout=300 + 60 * len(seeds))
    assert "0 of the programs failed" in output


@pytest.mark.parametrize(
    "seeds", [range(300, 302), pytest.param(range(302, 330), marks=pytest.mark.slow)], ids=repr
)
def test_on_two_processes_with_different_hash_seeds(seeds, tmp_path):
    on_two_hash_seeds(seeds, tmp_path)
