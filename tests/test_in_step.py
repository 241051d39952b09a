"""Ranks that disagree, fail or exit."""

import subprocess
import sys

import pytest

from shardir import Mesh, ShardirError
from tests.models import Words, words
from tests.parity import ROOT, assert_close, assert_same_steps, eager_step, parallel_step


def test_ranks_out_of_step():
    done = subprocess.run([sys.executable, "-m", "tests.out_of_step"], cwd=ROOT, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()


def test_a_closed_step_keeps_its_state(tmp_path):
    eager = eager_step(Words)
    with parallel_step(Words, words, Mesh(dp=2), zero=3) as step:
        assert_same_steps(step, eager, words)
        saving = step.save(tmp_path, background=True)
    assert saving.done()
    step.close()
    assert_close(step.full_state_dict(), dict(eager.full_state_dict()))
    for call in (step, step.evaluate):
        with pytest.raises(ShardirError, match="the step is closed"):
            call(words())
