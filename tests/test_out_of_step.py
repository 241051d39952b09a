"""Real ranks that disagree or fail."""

import gc
import os
import signal
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardir
from shardir import Mesh, ShardirError
from shardir.comm.connections import roll_call
from shardir.comm.world import connect
from tests.faults import fail_next_update
from tests.launcher import on_processes, on_ranks
from tests.models import Words, words
from tests.parity import assert_close, assert_same_steps, eager_step, parallel_step, seeded, sgd

DP, PP, TP = Mesh(dp=2), Mesh(pp=2), Mesh(tp=2)
BATCH = seeded(words)


def new_step(mesh, model=Words, **options):
    """With a timeout longer than the rank lives, so that waiting for it fails the test."""
    return parallel_step(model, words, mesh, plan="megatron", timeout=1000, **options)


def refused(text):
    return pytest.raises(ShardirError, match=text)


def with_a_bad_token(row):
    ids = BATCH["ids"].clone()
    ids[row, 0] = 13
    return BATCH | {"ids": ids}


def a_failure_before_any_write(rank, folder):
    for mesh, options, culprit in [(DP, {"zero": 3}, 1), (PP, {"microbatches": 2}, 0)]:
        step, eager = new_step(mesh, **options), eager_step(Words)
        assert_same_steps(step, eager, words, [0])
        with refused(
            "embedding failed"
            if rank == culprit
            else f"rank {culprit} failed in step 2: .*embedding"
        ):
            step(with_a_bad_token(3))
        assert_same_steps(step, eager, words, [1, 2])
    with refused("not a set" if rank else "rank 1 failed in step 5: .*not a set"):
        step({1} if rank else BATCH)
    with refused("embedding failed"):
        step.evaluate(torch.full((4, 6), 13))
    assert_same_steps(step, eager, words, [3])


def a_failure_that_reaches_the_others_in_turn(rank, folder):
    model = partial(Words, dropout=0.5)
    step, eager = new_step(Mesh(dp=2, pp=2), model, rng="exact", microbatches=1), eager_step(model)
    before = torch.get_rng_state()
    with refused("embedding failed"):
        step(with_a_bad_token(3))
    assert torch.equal(torch.get_rng_state(), before)
    assert_same_steps(step, eager, words)


def a_failure_in_the_update(rank, folder):
    step, other = new_step(DP, zero=1), new_step(TP)
    step.save(folder)
    if rank == 1:
        fail_next_update(torch.OutOfMemoryError("no room"))
    with pytest.raises(torch.OutOfMemoryError if rank else ShardirError, match="no room"):
        step(BATCH)
    for call in (lambda: step(BATCH), step.full_state_dict, lambda: step.save(folder)):
        with refused(
            "failed midway through step 1, so the state is partly updated; load a checkpoint"
        ):
            call()
    assert_same_steps(other, eager_step(Words), words)
    step.load(folder, weights_only=True)
    with refused("partly updated"):
        step(BATCH)
    step.load(folder)
    assert_same_steps(step, eager_step(Words), words)


def a_failure_after_the_others_have_finished(rank, folder):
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


def different_values(rank, folder):
    for mesh in (DP, PP):
        model, eager = seeded(Words), eager_step(Words)
        optimizer = sgd(model)
        step = shardir.parallelize(model, BATCH, mesh, optimizer=optimizer)
        for rows in (4, 8):
            assert_same_steps(step, eager, partial(words, rows), [0])
        with refused(
            r"in step 3, batch\['ids'\] is int64\[4, 6\] on rank 0, but int64\[8, 6\] on rank 1"
        ):
            step(words(4 + 4 * rank))
        with refused("local= is False on rank 0, but True on rank 1"):
            step(BATCH, local=rank == 1)
        optimizer.param_groups[0]["lr"] = 0.1 if rank else 0.05
        with refused("lr of parameter group 0 is 0.05 on rank 0, but 0.1 on rank 1"):
            step(BATCH)
        optimizer.param_groups[0]["lr"] = 0.1
        backwards = dict(reversed(BATCH.items()))
        assert_close(step(backwards if rank else BATCH), eager(BATCH))


def good_batches_after_one_that_only_one_rank_has_traced(rank, folder):
    step, eager = new_step(DP), eager_step(Words)
    model = shardir.distribute(seeded(Words), DP)
    for call in (step, lambda batch: model(**batch)):
        with refused(r"batch\['ids'\] is int64\[4, 6\] on rank 0, but int64\[3, 6\] on rank 1"):
            call(words(4 - rank))
    for make_batch in (words, partial(words, length=5)):
        assert_same_steps(step, eager, make_batch, [0])
        assert_close(model(**seeded(make_batch)), seeded(Words)(**seeded(make_batch)))


def different_calls(rank, folder):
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


def resources():
    gc.collect()
    return {kind: os.listdir(f"/proc/self/{kind}") for kind in ("fd", "task")}


def assert_released(before):
    """The kernel lists a thread for a moment after it has been joined."""
    deadline = time.monotonic() + 10
    while any(len(now) > len(before[kind]) for kind, now in resources().items()):
        assert time.monotonic() < deadline, (before, resources())
        time.sleep(0.1)


def closed_and_discarded_steps(rank, folder):
    new_step(DP)(BATCH)
    before = resources()
    threads = threading.active_count()
    with new_step(DP, zero=3) as step:
        eager = eager_step(Words)
        assert_same_steps(step, eager, words)
        saving = step.save(folder, background=True)
    assert saving.done() and threading.active_count() == threads
    assert_released(before)
    assert_close(step.full_state_dict(), dict(eager.full_state_dict()))
    with refused("the step is closed"):
        step(BATCH)
    new_step(DP).save(folder, background=True).result()
    assert_released(before)


def a_read_on_one_rank_while_the_other_is_in_a_barrier(rank, folder):
    roll_call.INTERVAL_SECONDS = 0.5
    model = shardir.distribute(seeded(Words), DP, zero=3)
    model(**BATCH).backward()
    if rank == 0:
        here = r"at .*test_out_of_step.py:\d+"
        waits = (
            rf"rank 0 waits in a read of .* {here}, while rank 1 waits in dist.barrier\(\) {here}"
        )
        with refused(f"the ranks deadlock: {waits}; .*shardir.save"):
            torch.save(model.state_dict(), folder / "weights.pt")
    dist.barrier()


def a_rank_that_is_only_slow(rank, folder):
    roll_call.INTERVAL_SECONDS = 0.5
    world = connect(DP, "cpu")
    with mock.patch.object(
        roll_call.logger, "warning", side_effect=lambda *_: (folder / "told").touch()
    ) as warning:
        while rank == 1 and not (folder / "told").exists():
            time.sleep(0.05)
        assert world.all_gather_object(rank) == [0, 1]
    assert warning.call_count == 1 - rank
    assert rank == 1 or "rank 0 waits in an exchange at" in warning.call_args.args[1]


def blocks_without_meetings(rank, folder):
    world = connect(DP, "cpu")
    assert world.all_alike("a ballot", lambda: 1)
    assert not world.all_alike("a ballot", lambda: rank)
    before = world._links.control.round
    with world.unchecked(), world.in_step("a norm", lambda: {"order": 2}):
        assert world._links.control.round == before
        assert world.all_gather_object(rank) == [0, 1]
    with (
        pytest.raises(ZeroDivisionError if rank else ShardirError, match="division by zero"),
        world.unchecked(),
    ):
        1 / (1 - rank)
        world.broadcast(torch.ones(1))
    assert world.all_alike("a ballot", lambda: 1)
    with world.unchecked(), world.in_step("a norm", lambda: {"order": rank}):
        pass
    with refused("a norm differs between rank 0 and rank 1"):
        world.all_gather_object(rank)


ON_TWO_RANKS = [
    blocks_without_meetings,
    a_failure_before_any_write,
    a_failure_in_the_update,
    a_failure_after_the_others_have_finished,
    different_values,
    good_batches_after_one_that_only_one_rank_has_traced,
    different_calls,
    closed_and_discarded_steps,
    a_read_on_one_rank_while_the_other_is_in_a_barrier,
    a_rank_that_is_only_slow,
]
SOCKETS = {"SHARDIR_SHARED_MEMORY": "0"}
"""Makes the ranks talk as they would between nodes."""


@pytest.mark.parametrize("scenario", ON_TWO_RANKS)
def test_on_one_node(scenario, tmp_path):
    on_ranks(scenario, tmp_path)


@pytest.mark.parametrize("scenario", [a_failure_in_the_update, a_rank_that_is_only_slow])
def test_over_sockets(scenario, tmp_path):
    on_ranks(scenario, tmp_path, env=SOCKETS)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ON_TWO_RANKS)
def test_all_over_sockets(scenario, tmp_path):
    on_ranks(scenario, tmp_path, env=SOCKETS)


@pytest.mark.parametrize(
    "env", [{}, pytest.param(SOCKETS, marks=pytest.mark.slow)], ids=["pipes", "sockets"]
)
def test_on_four_ranks(env, tmp_path):
    on_ranks(a_failure_that_reaches_the_others_in_turn, tmp_path, count=4, env=env)


def killed_while_sharing_memory():
    os.posix_fallocate = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with refused("another rank has died"):
        new_step(DP)


def test_a_rank_that_is_killed_leaves_no_shared_memory():
    before = set(Path("/dev/shm").glob("shardir*"))
    launch = on_processes(killed_while_sharing_memory, check=False)
    assert launch.codes == [-signal.SIGKILL, 0], launch.output
    assert set(Path("/dev/shm").glob("shardir*")) <= before


def without_gloo_between_the_nodes():
    dist.init_process_group("gloo")  # in the place of the user's NCCL group
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with refused("absent0.*needs gloo beside NCCL.*set GLOO_SOCKET_IFNAME"):
        connect(DP, "cpu")


def test_ranks_that_gloo_cannot_connect_are_told_the_way_out():
    on_processes(without_gloo_between_the_nodes)
