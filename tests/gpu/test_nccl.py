"""What the runtime does differently between GPUs, on two processes with the emulator."""

import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardir
from shardir import Mesh, ShardirError
from shardir.backend.env import Env
from shardir.backend.targets.cudagraphs import Replayer
from shardir.comm.connections import alarm
from shardir.comm.connections.links import GroupKey, Links
from shardir.comm.in_step.checksums import Checksum, _Download
from shardir.comm.job import membership
from shardir.comm.world import connect
from tests.faults import fail_next_update
from tests.launcher import on_ranks
from tests.models import Words, words
from tests.parity import assert_same_steps, eager_step, parallel_step, seeded
from tests.test_same_batch import DIFFERS, Net, rows

pytestmark = [pytest.mark.gpu, pytest.mark.emulated_gpu]

DP = Mesh(dp=2)


def a_rank_that_waits_for_its_gpu(rank):
    world = connect(DP, "cuda")
    with (
        pytest.raises(MemoryError) if rank else nullcontext(),
        world.in_step("step", numbered=True),
    ):
        if rank:
            raise MemoryError("no room")
        wait = world.comm(rank).world.all_reduce(torch.ones(1, device="cuda"), "sum")
    if rank == 0:
        wait()  # as `loss.item()` does after the step, until its collective is aborted
    for restores in (False, True):
        lost = "rank 1 failed in step 1: MemoryError: no room; the GPUs' state is lost"
        with pytest.raises(ShardirError, match=lost), world.in_step("load", restores=restores):
            pass


def an_alarm_from_before_a_restart_is_not_heard(rank):
    """A script that makes its own default group gets torchrun's store as the last attempt left it."""

    def attempt():
        links = Links()
        links.group(GroupKey(links.everyone, "nccl", None))
        return links

    dist.init_process_group("gloo")
    store = dist.group.WORLD.get_group_store()
    alarm.POLL_SECONDS = 0.01
    with mock.patch.object(dist.ProcessGroup, "get_group_store", lambda _: store):
        attempt().abort("no room")
        restarted = attempt()
        time.sleep(0.3)
    assert not restarted.is_aborted


def failing_alike_aborts_nothing(rank):
    step = parallel_step(Words, words, DP, zero=0)
    with pytest.raises(ShardirError, match="not a set"):
        step({1} if rank else words())
    assert_same_steps(step, eager_step(Words), words)
    fail_next_update(torch.OutOfMemoryError(f"no room on GPU {rank}"))
    with pytest.raises(torch.OutOfMemoryError):
        step(words())
    with pytest.raises(ShardirError, match="partly updated"):
        step(words())
    assert not step._session.world._links.is_aborted


def nccls_own_errors_and_complex_sums(rank):
    group = connect(DP, "cuda").comm(rank).group(DP, DP.axes)
    out = torch.empty(1, dtype=torch.cfloat, device="cuda")
    group.reduce_scatter(out, torch.tensor([1 + 2j, 3 + 4j]).cuda(), [1, 1], "sum")()
    assert out.item() == (6 + 8j if rank else 2 + 4j)
    error = dist.DistBackendError("NCCL error\nLast error:\nDuplicate GPU detected")
    with (
        mock.patch.object(dist, "all_reduce", side_effect=error),
        pytest.raises(dist.DistBackendError) as caught,
    ):
        group.all_reduce(torch.ones(1, device="cuda"), "sum")
    assert caught.value is error


def replayed(rank, capture_fails):
    """Calls a step three times under a mock of CUDA graphs, and returns the mock graph and the replayer."""
    world = connect(DP, "cuda")
    env = Env(world.device, comm=world.comm(rank))
    env.comm.group(DP, DP.axes)
    graph = mock.Mock()
    capture = mock.Mock(
        side_effect=RuntimeError("no capture") if capture_fails else None,
        return_value=nullcontext(),
    )
    replayer = Replayer(lambda x, momentum: [x], env, 2, ())
    with mock.patch.multiple(torch.cuda, CUDAGraph=lambda: graph, graph=capture):
        for _ in range(3):
            with world.in_step("step"):
                replayer(torch.ones(1, device="cuda"), 0.9)
    return graph, replayer


def a_capture_that_fails_on_one_rank(rank):
    graph, _ = replayed(rank, capture_fails=rank == 1)
    assert graph.replay.call_count == 0 and graph.reset.call_count == 1 - rank


@pytest.mark.parametrize(
    "scenario",
    [
        a_rank_that_waits_for_its_gpu,
        an_alarm_from_before_a_restart_is_not_heard,
        failing_alike_aborts_nothing,
        nccls_own_errors_and_complex_sums,
        a_capture_that_fails_on_one_rank,
    ],
)
def test_failures(scenario):
    on_ranks(scenario)


def leaving(rank, crashed):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as watched:
        graph, _replayer = replayed(rank, capture_fails=False)
    assert graph.replay.call_count == watched.call_count == 2
    job, membership._current = membership._current, None
    with (
        mock.patch.object(dist, "destroy_process_group") as destroy,
        mock.patch.object(
            membership, "abort_default_group", side_effect=graph.reset.assert_called_once
        ) as abort,
    ):
        job.leave(crashed)
    assert (graph.reset.call_count, destroy.call_count, abort.call_count) == (1, 0, not crashed)


@pytest.mark.parametrize("crashed", [False, True])
def test_replays_are_watched_and_exits_wait_for_nothing(crashed):
    on_ranks(leaving, crashed)


@pytest.mark.parametrize("size", [5, 30_000])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_a_checksum_is_the_same_on_both_devices(size, dtype):
    x = torch.randn(size).mul(3).round().to(dtype)
    on_gpu = Checksum(x.cuda())
    assert on_gpu.has_arrived(wait=True) and on_gpu.value == Checksum(x).value


def gpu_is_behind(is_behind=True):
    return mock.patch.object(_Download, "is_done", lambda _: not is_behind)


def batches_on_the_gpu(rank, folder):
    from tests.emulated_gpu import counting_syncs

    # Looking for rows to skip would wait once for the batch.
    step = parallel_step(Net, rows, DP, skip_rows=False)
    model = shardir.distribute(seeded(Net), DP, skip_rows=False)
    same = seeded(rows).cuda()
    different = same + rank
    for call in (step, lambda x: model(x).backward()):
        call(same)
        for is_behind in (False, rank == 1, True, False):
            before = step._session.world._links.control.round
            with counting_syncs() as syncs, gpu_is_behind(is_behind):
                call(same)
            assert not syncs
            assert step._session.world._links.control.round - before == (1 if call is step else 2)
    step.save(folder)
    with gpu_is_behind():
        step(different)
        with pytest.raises(ShardirError, match=DIFFERS):
            step.save(folder)
    with pytest.raises(ShardirError, match="the state is wrong"):
        step.save(folder)
    step.load(folder)
    with gpu_is_behind(rank == 1):
        step(different)
    with pytest.raises(ShardirError, match=DIFFERS):
        step(same)
        step(same)


def test_batches_on_the_gpu_are_compared_with_no_wait_and_before_a_save(tmp_path):
    on_ranks(batches_on_the_gpu, tmp_path)


def a_last_batch_that_differs(rank):
    step = parallel_step(Net, rows, DP)
    with gpu_is_behind():
        step(seeded(rows).cuda() + rank)


def test_a_run_whose_last_batches_differ_fails():
    launch = on_ranks(a_last_batch_that_differs, check=False)
    assert launch.codes == [1, 1] and launch.output.count("add local=True") == 2, launch.output
