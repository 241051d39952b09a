"""Ranks that disagree or fail: `python -m tests.out_of_step [SCENARIO...]`."""

import gc
import os
import signal
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint  # so that no rank has to import it

import shardir
from shardir import Mesh, ShardirError
from shardir.runtime.distributed.world import connect
from tests import mock_nccl
from tests.faults import fail_next_update
from tests.forks import main, on_ranks
from tests.models import Words, words
from tests.parity import assert_close, assert_same_steps, eager_step, parallel_step, seeded, sgd

DP, PP, TP = Mesh(dp=2), Mesh(pp=2), Mesh(tp=2)
BATCH = seeded(words)


def new_step(mesh, model=Words, **options):
    """With a timeout longer than the rank lives, so that waiting for it fails the test."""
    return parallel_step(model, words, mesh, plan="megatron", timeout=1000, **options)


def refused(text):
    return pytest.raises(ShardirError, match=text)


def on_both_transports(work, count=2):
    for shared_memory in "10":
        with mock.patch.dict(os.environ, SHARDIR_SHARED_MEMORY=shared_memory), tempfile.TemporaryDirectory() as folder:
            assert on_ranks(partial(work, folder=Path(folder)), count) == [0] * count


def with_a_bad_token(row):
    ids = BATCH["ids"].clone()
    ids[row, 0] = 13
    return BATCH | {"ids": ids}


def a_failure_before_any_write():
    def work(rank, folder):
        for mesh, options, culprit in [(DP, {"zero": 3}, 1), (PP, {"microbatches": 2}, 0)]:
            step, eager = new_step(mesh, **options), eager_step(Words)
            assert_same_steps(step, eager, words, [0])
            with refused("embedding failed" if rank == culprit else f"rank {culprit} failed in step 2: .*embedding"):
                step(with_a_bad_token(3))
            assert_same_steps(step, eager, words, [1, 2])
        with refused("not a set" if rank else "rank 1 failed in step 5: .*not a set"):
            step({1} if rank else BATCH)
        with refused("embedding failed"):
            step.evaluate(torch.full((4, 6), 13))
        assert_same_steps(step, eager, words, [3])

    on_both_transports(work)


def a_failure_that_reaches_the_others_in_turn():
    def work(rank, folder):
        model = partial(Words, dropout=0.5)
        step, eager = new_step(Mesh(dp=2, pp=2), model, rng="exact", microbatches=1), eager_step(model)
        before = torch.get_rng_state()
        with refused("embedding failed"):
            step(with_a_bad_token(3))
        assert torch.equal(torch.get_rng_state(), before)
        assert_same_steps(step, eager, words)

    on_both_transports(work, 4)


def a_failure_in_the_update():
    def work(rank, folder):
        step, other = new_step(DP, zero=1), new_step(TP)
        step.save(folder)
        if rank == 1:
            fail_next_update(torch.OutOfMemoryError("no room"))
        with pytest.raises(torch.OutOfMemoryError if rank else ShardirError, match="no room"):
            step(BATCH)
        for call in (lambda: step(BATCH), step.full_state_dict, lambda: step.save(folder)):
            with refused("failed midway through step 1, so the state is partly updated; load a checkpoint"):
                call()
        assert_same_steps(other, eager_step(Words), words)
        step.load(folder, weights_only=True)
        with refused("partly updated"):
            step(BATCH)
        step.load(folder)
        assert_same_steps(step, eager_step(Words), words)

    on_both_transports(work)


def a_failure_after_the_others_have_finished():
    def work(rank, folder):
        world = connect(DP, "cpu")

        def update(fails):
            with world.in_step("update") as call:
                call.writes = not fails
                1 / (not fails)

        with pytest.raises(ZeroDivisionError if rank else ShardirError, match="division by zero"):
            update(fails=rank == 1)
            dist.barrier()
            update(fails=False)
        if rank == 1:
            dist.barrier()
        with refused("updated the state of only one of rank 0 and rank 1"):
            update(fails=False)

    on_both_transports(work)


def different_values():
    def work(rank, folder):
        for mesh in (DP, PP):
            model, eager = seeded(Words), eager_step(Words)
            optimizer = sgd(model)
            step = shardir.parallelize(model, BATCH, mesh, optimizer=optimizer)
            for rows in (4, 8):
                assert_same_steps(step, eager, partial(words, rows), [0])
            with refused(r"in step 3, batch\['ids'\] is int64\[4, 6\] on rank 0, but int64\[8, 6\] on rank 1"):
                step(words(4 + 4 * rank))
            with refused("local= is False on rank 0, but True on rank 1"):
                step(BATCH, local=rank == 1)
            optimizer.param_groups[0]["lr"] = 0.1 if rank else 0.05
            with refused("lr of parameter group 0 is 0.05 on rank 0, but 0.1 on rank 1"):
                step(BATCH)
            optimizer.param_groups[0]["lr"] = 0.1
            backwards = dict(reversed(BATCH.items()))
            assert_close(step(backwards if rank else BATCH), eager(BATCH))

    on_both_transports(work)


def different_calls():
    def work(rank, folder):
        step, other = new_step(DP, zero=3), new_step(DP)
        step.save(folder)
        calls = {
            "save": lambda: step.save(folder),
            "save_pretrained": lambda: step.save_pretrained(folder / "weights"),
            "evaluate 1": lambda: step.evaluate(BATCH),
            "full_state_dict": step.full_state_dict,
            "load": lambda: step.load(folder),
            "the set-up of a step": lambda: new_step(DP),
        }
        for name, call in calls.items():
            step(BATCH)
            with refused(f"rank 0 is in {name}, rank 1 in step 2; every rank"):
                step(BATCH) if rank else call()
            with refused("rank 0 is in step 2, rank 1 in step 3"):
                step(BATCH)
            step.load(folder)
        with refused("rank 0 is in step 1, rank 1 in step 1 of another step"):
            (other if rank else step)(BATCH)
        with refused("background= is False on rank 0"):
            step.save(folder, background=rank == 1)
        with refused("expected the path of a folder"):
            step.save(None if rank else folder, background=True)

    on_both_transports(work)


def resources():
    gc.collect()
    return {kind: os.listdir(f"/proc/self/{kind}") for kind in ("fd", "task")}


def assert_released(before):
    """The kernel lists a thread for a moment after it has been joined."""
    deadline = time.monotonic() + 10
    while any(len(now) > len(before[kind]) for kind, now in resources().items()):
        assert time.monotonic() < deadline, (before, resources())
        time.sleep(0.1)


def closed_and_discarded_steps():
    def work(rank, folder):
        new_step(DP)(BATCH)
        before = resources()
        with new_step(DP, zero=3) as step:
            eager = eager_step(Words)
            assert_same_steps(step, eager, words)
            saving = step.save(folder, background=True)
        assert saving.done() and threading.active_count() == 1
        assert_released(before)
        assert_close(step.full_state_dict(), dict(eager.full_state_dict()))
        with refused("the step is closed"):
            step(BATCH)
        new_step(DP).save(folder, background=True).result()
        assert_released(before)

    on_both_transports(work)


def killed_while_sharing_memory():
    def work(rank):
        os.posix_fallocate = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with refused("another rank has died"):
            new_step(DP)

    before = set(Path("/dev/shm").glob("shardir*"))
    assert on_ranks(work) == [-signal.SIGKILL, 0]
    assert set(Path("/dev/shm").glob("shardir*")) <= before


if __name__ == "__main__":
    torch.set_num_threads(1)
    parallel_step(Words, words, Mesh(dp=1))  # imports, once for all ranks, what tracing needs
    main(
        [
            a_failure_before_any_write,
            a_failure_that_reaches_the_others_in_turn,
            a_failure_in_the_update,
            a_failure_after_the_others_have_finished,
            different_values,
            different_calls,
            closed_and_discarded_steps,
            killed_while_sharing_memory,
            *mock_nccl.SCENARIOS,
        ]
    )
