"""Starting, restarting and closing a rank."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardir import Mesh, ShardirError
from shardir.comm.job.launch import choose_device, fresh_prefix
from tests.models import Words, words
from tests.parity import assert_close, assert_same_steps, eager_step, parallel_step


def test_a_restart_takes_a_new_prefix_whatever_is_left_in_the_store():
    store, prefixes = dist.HashStore(), []

    def start(rank):
        time.sleep(0.2 * (rank == 0))  # so that the others read the offer of the attempt before
        return fresh_prefix(store, rank, 3)

    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            prefixes += set(pool.map(start, range(3)))
    assert len(prefixes) == len(set(prefixes)) == 3


@pytest.mark.parametrize(("gpus", "local_rank", "expected"), [(4, "2", 2), (1, "2", 0), (4, "", 0)])
def test_a_rank_takes_the_gpu_of_its_local_rank(gpus, local_rank, expected, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    with mock.patch.multiple(
        torch.cuda, is_available=lambda: True, device_count=lambda: gpus, current_device=int
    ):
        assert choose_device(None, use_local_rank=True) == torch.device("cuda", expected)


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
