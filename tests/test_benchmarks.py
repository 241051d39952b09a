"""The benchmarks run, and their contenders' losses agree. Their times are not looked at."""

import subprocess
import sys

import pytest

from tests.launcher import ROOT


def run(*words):
    command = [sys.executable, "-m", "benchmarks", *words]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_an_unknown_name_lists_the_choices():
    result = run("feature")
    assert result.returncode and "real_batches" in result.stderr and "features" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "row"),
    [
        ("features --sizes small --rounds 1", "| checkpoints |"),
        ("real_batches --only group --warm-up 1 --rounds 1", "| GRPOTrainer |"),
    ],
    ids=["features", "real_batches"],
)
def test_a_table_is_printed(command, row):
    result = run(*command.split())
    assert result.returncode == 0, result.stderr
    assert row in result.stdout
