"""The simulator and real process groups. On real processes, this file is the script of each rank."""

import logging
import os
import random
import threading

import pytest
import torch
import torch.distributed as dist

from shardir import Mesh, ShardirError
from shardir.backend.collectives.shards import cut
from shardir.backend.collectives.transfers import reshard
from shardir.comm.transports.gloo import GlooGroup
from shardir.comm.transports.shared_memory import NodeGroup
from shardir.comm.world import connect
from shardir.dialects.dist.notation import parse_layout
from tests.launcher import script_on_processes
from tests.reshard_cases import Case, cases_on, check_in, random_mesh

MESH = Mesh(dp=3)


def total(world, rank, size=1):
    tensor = torch.full([size], float(rank))
    world.comm(rank).group(MESH, MESH.axes).all_reduce(tensor, "sum")()
    return tensor.tolist()


def test_one_line_says_that_ranks_are_simulated(caplog):
    with caplog.at_level(logging.INFO):
        assert connect(MESH, "cpu").runs_all_ranks
    assert ["simulating 3 ranks" in record.getMessage() for record in caplog.records] == [True]


def test_ranks_take_turns_in_a_fixed_order():
    world, log = connect(MESH, "cpu"), []
    with torch.no_grad():
        world.run(
            lambda rank: [
                log.append((rank, total(world, rank), torch.is_grad_enabled())) for _ in range(2)
            ]
        )
    assert log == [(rank, [3], False) for rank in (2, 0, 1, 1, 0, 2)]


def test_sends_block():
    world = connect(Mesh(pp=2), "cpu")

    def both_send_first(rank):
        world.comm(rank).send(torch.ones(2), 1 - rank)
        world.comm(rank).recv(torch.ones(2), 1 - rank)()

    with pytest.raises(
        ShardirError, match=r"deadlock: rank 0 waits for ranks \[1\] in a message .* rank 1 waits"
    ):
        world.run(both_send_first)


@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (
            lambda world, rank: rank and total(world, rank),
            ShardirError,
            r"rank 1 waits for ranks \[0\] in all_reduce",
        ),
        (
            lambda world, rank: total(world, rank, 1 + rank // 2),
            ShardirError,
            "all_reduce .* of 1 x .* of 2 x",
        ),
        (
            lambda world, rank: total(world, rank, 1 // (1 - rank)),
            ZeroDivisionError,
            "on simulated rank 1",
        ),
    ],
)
def test_a_failed_run_ends_and_the_next_one_works(function, error, text):
    world, threads = connect(MESH, "cpu"), threading.active_count()
    with pytest.raises(error, match=text):
        world.run(lambda rank: function(world, rank))
    assert threading.active_count() == threads
    assert world.run(lambda rank: total(world, rank)) == [[3]] * 3


@pytest.mark.parametrize(
    "options", [{"timeout": 0}, {"timeout": "1s"}, {"timeout": float("nan")}, {"device": "gpu"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ShardirError, match=next(iter(options))):
        connect(MESH, **options)


def test_the_mesh_must_fit_the_launch(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ShardirError, match="has 3 ranks, but the world size is 2"):
        connect(MESH, "cpu")


def test_real_processes():
    assert script_on_processes(__file__, 4).count("rank is done") == 4


def check_reshards(timeout, kind):
    for seed in range(0, 120, 4):
        rng = random.Random(seed)
        mesh = random_mesh(rng, rng.choice([[4], [2, 2], [2, 2], [2, 1, 2]]))
        world, case = connect(mesh, "cpu", timeout), Case(seed, mesh)
        check_in(world, cases_on(mesh, seed))
        assert torch.equal(
            world.whole(case.source, case.dtype, {dist.get_rank(): case.operand(dist.get_rank())}),
            case.whole,
        )
    assert type(world.comm(dist.get_rank()).group(mesh, mesh.axes)) is kind


def check_large_tensors(timeout):
    """These take several rounds through shared memory, the last of which is uneven."""
    mesh, whole = Mesh(a=2, b=2), torch.arange(1_200_007.0)
    comm, rank = connect(mesh, "cpu", timeout).comm(dist.get_rank()), dist.get_rank()
    for source, target, copies in [
        ("[_], partial<sum: a*b>", "[_]", 4),
        ("[_], partial<sum: a>", "[_]", 2),
        ("[_], partial<sum: a*b>", "[a*b]", 4),
        ("[b*a]", "[_]", 1),
    ]:
        before, after = (parse_layout(text, mesh, whole.shape) for text in (source, target))
        result = reshard(cut(whole, before.with_partial(()), rank), before, after, comm)
        assert torch.equal(result, cut(copies * whole, after, rank))


def check_a_silent_rank(timeout):
    mesh, rank = Mesh(dp=4), dist.get_rank()
    dist.barrier()
    group = connect(mesh, "cpu", timeout).comm(rank).group(mesh, mesh.axes)
    if rank != 0:
        with pytest.raises(ShardirError, match="did not answer within the timeout"):
            group.all_reduce(torch.ones(1), "sum")()
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with pytest.raises(ShardirError, match="world size is 4"):
        connect(MESH)
    for shared_memory, timeout, kind in [("1", None, NodeGroup), ("0", 200, GlooGroup)]:
        os.environ["SHARDIR_SHARED_MEMORY"] = shared_memory
        check_large_tensors(timeout)
        check_reshards(timeout, kind)
        check_a_silent_rank(3 + int(shared_memory))
    print("rank is done", flush=True)
    dist.destroy_process_group()
