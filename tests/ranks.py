"""What test_processes.py runs on two real processes: `torchrun -m tests.ranks FOLDER CHECK...`."""

import os
import resource
import signal
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardir
from shardir import Mesh, Program, ShardirError, Step
from shardir.passes.searching import questions
from tests.models import Words, llama, words
from tests.parity import (
    adamw,
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)
from tests.zoo import FAST_LINKS, text

RANK = int(os.environ["RANK"])
DP, TP = Mesh(dp=2), Mesh(tp=2)


def llamas(_):
    for mesh in (DP, TP):
        for tied in (False, True):
            assert_parity(partial(llama, tied), text, mesh, plan="megatron")


def through_text(_):
    eager = eager_step(partial(llama, True))
    program = shardir.export(
        eager.model, text(), TP, optimizer=eager.optimizer, plan=eager.model.tp_plan
    )
    assert_same_steps(
        Step(Program.parse(str(program)), state=eager.model.state_dict()), eager, text
    )


def rank_0s_weights(_):
    for lazy in (False, True):
        torch.manual_seed(RANK)
        with shardir.lazy_init() if lazy else torch.device("meta" if RANK else "cpu"):
            model = Words()
        step = shardir.parallelize(
            model, words(), Mesh(dp=2, ranks=[1, 0]), optimizer=sgd(model), zero=1
        )
        assert_same_steps(step, eager_step(Words), lambda: words(3))
    step.load_state_dict(seeded(Words, 5 + RANK).state_dict())
    assert_close(step.full_state_dict(), seeded(Words, 5).state_dict(), rtol=0, atol=0)


def disagreements(_):
    with pytest.raises(ShardirError, match="compiled different programs"):
        shardir.parallelize(Words(), words(4 + RANK), DP)
    with pytest.raises(ShardirError, match="matches nothing"):
        shardir.parallelize(
            Words(), words(), DP, plan={"nothing": "colwise"} if RANK else "megatron"
        )
    with pytest.raises(ShardirError, match="world size is 2"):
        shardir.parallelize(Words(), words(), Mesh(dp=3))


def a_solver_out_of_time(_):
    """Rank 0 has no time to search, and rank 1 takes its plan all the same."""
    with mock.patch.object(questions, "DEFAULT_TIME_LIMIT", 60.0 * RANK):
        model = partial(llama, num_hidden_layers=1)
        step = assert_parity(model, text, TP, cluster=FAST_LINKS)
    assert "best plan so far" in str(step.report())


def results_are_the_callers_own(_):
    step = parallel_step(Words, words, DP, clip_grad_norm=1.0)
    results = step(seeded(words, 1)), step.grad_norm
    values = [float(result) for result in results]
    step(seeded(words, 2))
    assert [float(result) for result in results] == values


def local_rows(_):
    step, eager = parallel_step(Words, words, DP), eager_step(Words)
    with pytest.raises(ShardirError, match="only in their number of rows"):
        step(words(2, 5 + RANK), local=True)
    for counts in ((2, 2), (1, 3), (1, 0)):
        batch = seeded(partial(words, sum(counts)))
        assert_close(
            step({key: value.split(counts)[RANK] for key, value in batch.items()}, local=True),
            eager(batch),
        )
    assert_close(step.evaluate(batch["ids"]), eager.model(batch["ids"]))


def checkpoints(folder):
    """Carries on from the simulator's checkpoint, and leaves one for it."""
    step, eager = parallel_step(Words, words, DP, adamw, zero=3), eager_step(Words, adamw)
    eager(seeded(words))
    step.load(folder / "simulated")
    assert_same_steps(step, eager, words, [0])
    future = step.save(folder / "real", background=True)
    assert_same_steps(step, eager, words, [1])
    future.result()
    step.save_pretrained(folder / "weights")
    step.load(folder / "weights")
    assert_close(step.full_state_dict(), eager.full_state_dict())
    _full_disk_on_one_rank(step, folder / "real")


def _full_disk_on_one_rank(step, path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for save, full in ((step.save, 1), (step.save_pretrained, 0)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]) if full == RANK else limits)
        with pytest.raises(ShardirError, match=r"cannot write .*real.*File too large"):
            save(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def fsdp2s_checkpoint(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(seeded(Words, 3))
    dcp.save(
        dict(zip(("model", "optim"), get_state_dict(model, adamw(model)), strict=True)),
        checkpoint_id=folder / "f",
    )
    step = parallel_step(Words, words, TP, plan="megatron", lazy=True)
    step.load(folder / "f")
    assert_close(step.full_state_dict(), seeded(Words, 3).state_dict(), rtol=0, atol=0)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name](Path(sys.argv[1]))
        print(f"{name} passed on rank {dist.get_rank()}", flush=True)
