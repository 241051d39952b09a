"""What the runtime does differently under NCCL, with gloo in its place. `tests.out_of_step` runs these."""

import threading
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardir import Mesh, ShardirError
from shardir.backend.env import Env
from shardir.backend.targets.cudagraphs import Replayer
from shardir.runtime.distributed import alarm, membership, processes
from shardir.runtime.distributed.gloo import GlooGroup
from shardir.runtime.distributed.groups import NativeGroup
from shardir.runtime.distributed.links import GroupKey, Links
from shardir.runtime.distributed.world import connect
from tests.faults import fail_next_update
from tests.forks import on_ranks
from tests.models import Words, words
from tests.parity import assert_same_steps, eager_step, parallel_step

DP = Mesh(dp=2)
ABORTED = threading.Event()


def on_mock_nccl(work):
    def abort(group):
        ABORTED.set()
        GlooGroup(group.handle, group.ranks, dist.get_rank(), group.activity).abort()

    real = dist.new_subgroups_by_enumeration
    with (
        mock.patch.object(dist, "new_subgroups_by_enumeration", lambda ranks, timeout, _: real(ranks, timeout, "gloo")),
        mock.patch.object(processes, "backend_for", lambda _: "nccl"),
        mock.patch.object(processes, "gpu_identity", lambda _: ("host", dist.get_rank())),
        mock.patch.object(NativeGroup, "abort", abort),
    ):
        assert on_ranks(work) == [0, 0]


def a_rank_that_waits_for_its_gpu():
    def work(rank):
        world = connect(DP, "cpu")
        with pytest.raises(MemoryError) if rank else nullcontext(), world.in_step("step", numbered=True):
            if rank:
                raise MemoryError("no room")
        assert ABORTED.wait(60)  # as `loss.item()` does, until its collective is aborted
        for restores in (False, True):
            lost = "rank 1 failed in step 1: MemoryError: no room; the GPUs' state is lost"
            with pytest.raises(ShardirError, match=lost), world.in_step("load", restores=restores):
                pass

    on_mock_nccl(work)


def an_alarm_from_before_a_restart_is_not_heard():
    """A script that makes its own default group gets torchrun's store as the last attempt left it."""

    def attempt():
        links = Links()
        links.group(GroupKey(links.everyone, "nccl", None))
        return links

    def work(rank):
        store = dist.group.WORLD.get_group_store()
        with (
            mock.patch.object(dist.ProcessGroup, "get_group_store", lambda _: store),
            mock.patch.object(alarm, "POLL_SECONDS", 0.01),
        ):
            attempt().abort("no room")
            restarted = attempt()
            time.sleep(0.3)
        assert not restarted.is_aborted

    on_mock_nccl(work)


def failing_alike_aborts_nothing():
    def work(rank):
        step, eager = parallel_step(Words, words, DP, zero=0), eager_step(Words)
        with pytest.raises(ShardirError, match="embedding failed"):
            step(words() | {"ids": torch.full((4, 6), 13)})
        with pytest.raises(ShardirError, match="not a set"):
            step({1} if rank else words())
        assert_same_steps(step, eager, words)
        fail_next_update(torch.OutOfMemoryError(f"no room on GPU {rank}"))
        with pytest.raises(torch.OutOfMemoryError):
            step(words())
        with pytest.raises(ShardirError, match="partly updated"):
            step(words())
        assert not ABORTED.is_set()

    on_mock_nccl(work)


def ranks_on_one_gpu():
    def work(rank):
        with (
            mock.patch.object(processes, "gpu_identity", lambda _: ("node7", "GPU-0")),
            pytest.raises(ShardirError, match=r"rank 0 and rank 1 are on the same GPU of node7.*LOCAL_RANK"),
        ):
            connect(DP, "cpu")

    on_mock_nccl(work)


def nccls_own_errors_and_complex_sums():
    def work(rank):
        group, out = connect(DP, "cpu").comm(rank).group(DP, DP.axes), torch.empty(1, dtype=torch.cfloat)
        group.reduce_scatter(out, torch.tensor([1 + 2j, 3 + 4j]), [1, 1], "sum")()
        assert out.item() == (6 + 8j if rank else 2 + 4j)
        error = dist.DistBackendError("NCCL error\nLast error:\nDuplicate GPU detected")
        with mock.patch.object(dist, "all_reduce", side_effect=error), pytest.raises(dist.DistBackendError) as caught:
            group.all_reduce(torch.ones(1), "sum")
        assert caught.value is error

    on_mock_nccl(work)


def replayed(world, rank, capture_fails):
    """Calls a step three times under a mock of CUDA graphs, and gives the mock graph and the replayer."""
    env, graph = Env(world.device, comm=world.comm(rank)), mock.Mock()
    env.comm.group(DP, DP.axes)
    capture = mock.Mock(side_effect=RuntimeError("no capture") if capture_fails else None, return_value=nullcontext())
    cuda = {"CUDAGraph": lambda: graph, "graph": capture, "current_stream": mock.Mock(), "set_stream": mock.Mock()}
    replayer = Replayer(lambda x, momentum: [x], env, 2, ())
    with mock.patch.multiple(torch.cuda, **cuda):
        for _ in range(3):
            with world.in_step("step"):
                replayer(torch.ones(1), 0.9)
    return graph, replayer


def a_capture_that_fails_on_one_rank():
    def work(rank):
        graph, _ = replayed(connect(DP, "cpu"), rank, capture_fails=rank == 1)
        assert graph.replay.call_count == 0 and graph.reset.call_count == 1 - rank

    on_mock_nccl(work)


def leaving(crashed):
    def work(rank):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as watched:
            graph, _replayer = replayed(connect(DP, "cpu"), rank, capture_fails=False)
        assert graph.replay.call_count == watched.call_count == 2
        job = membership.join(torch.device("cpu"), None)
        with (
            mock.patch.object(job, "_owns_default_group", True),
            mock.patch.object(dist, "destroy_process_group") as destroy,
            mock.patch.object(membership, "abort_default_group", side_effect=graph.reset.assert_called_once) as abort,
        ):
            job.leave(crashed)
        assert (graph.reset.call_count, destroy.call_count, abort.call_count) == (1, 0, not crashed)

    on_mock_nccl(work)


def replays_are_watched_and_exits_wait_for_nothing():
    for crashed in (False, True):
        leaving(crashed)


SCENARIOS = [
    a_rank_that_waits_for_its_gpu,
    an_alarm_from_before_a_restart_is_not_heard,
    failing_alike_aborts_nothing,
    ranks_on_one_gpu,
    nccls_own_errors_and_complex_sums,
    a_capture_that_fails_on_one_rank,
    replays_are_watched_and_exits_wait_for_nothing,
]
