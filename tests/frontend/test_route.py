"""Traces go through torch-mlir. Where they cannot, they are imported directly, and the log says so."""

import os
import subprocess
import sys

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


def test_a_trace_that_torch_mlir_cannot_express_is_logged(caplog):
    def make():
        return Probe(lambda _, y: sum(torch._foreach_mul([y, y.sin()], [2, 0.5])))

    assert_parity(make, batch, Mesh(dp=2), steps=1, plan={})
    assert caplog.text.count("torch-mlir cannot express this trace") == 1


def test_calls_that_differ_in_one_number_are_told_apart():
    """Each distinct call goes through torch-mlir once, and 0.0 equals -0.0."""

    def head(_, y):
        return y * y.copysign(0.0) + y.sin() * y.copysign(-0.0) + y * 2 + y * y + y.cos() * 3

    assert_parity(lambda: Probe(head), batch, Mesh(dp=2), steps=1, plan={})


def test_parallelize_without_torch_mlir():
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH_MLIR], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (line,) = (line for line in done.stderr.splitlines() if "torch-mlir" in line)
    assert "cannot be imported" in line
