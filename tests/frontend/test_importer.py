"""Importing a trace, which needs no torch-mlir."""

import os
import subprocess
import sys

import pytest
import torch

from shardir import Mesh
from tests.frontend.models import Probe, batch
from tests.parity import ROOT, assert_parity

WITHOUT_TORCH_MLIR = """
import sys
sys.modules["torch_mlir"] = None
import shardir
from tests.models import Words, words
from tests.parity import assert_parity
step = assert_parity(Words, words, shardir.Mesh(dp=2, tp=2), plan="megatron", lazy=True)
assert step.evaluate(words(2)["ids"]).shape == (2, 6, 13)
"""


def test_an_op_that_takes_a_list_of_numbers():
    def make():
        return Probe(lambda _, y: sum(torch._foreach_mul([y, y.sin()], [2, 0.5])))

    assert_parity(make, batch, Mesh(dp=2), steps=1, plan={})


def test_an_identity_matrix_whose_size_needs_more_than_a_byte():
    def head(_, y):
        return y @ torch.eye(y.shape[-1], 300)

    assert_parity(lambda: Probe(head), batch, Mesh(dp=2), steps=1, plan={})


def test_calls_that_differ_in_one_number_are_told_apart():
    """Shapes are cached by a call's arguments, and 0.0 equals -0.0."""

    def head(_, y):
        return y * y.copysign(0.0) + y.sin() * y.copysign(-0.0) + y * 2 + y * y + y.cos() * 3

    assert_parity(lambda: Probe(head), batch, Mesh(dp=2), steps=1, plan={})


@pytest.mark.slow
def test_parallelize_without_torch_mlir():
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH_MLIR], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
