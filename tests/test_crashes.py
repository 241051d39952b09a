"""One of two ranks is killed at each point of a save, and in a step."""

import itertools
import os
import signal
import time
from pathlib import Path

import pytest
import torch

import shardir
from shardir import Mesh, Program, ShardirError, Step
from tests.launcher import on_ranks
from tests.models import Weighted

ONES = torch.ones(2)
CALLS = ((torch, "save"), (os, "fsync"), (os, "replace"), (Path, "unlink"))


def filled(value):
    return Weighted(a=[value] * 5, b=[value] * 3)


@pytest.fixture(scope="module")
def program() -> Program:
    model = filled(0)
    program = shardir.export(
        model, ONES, Mesh(dp=2), optimizer=torch.optim.SGD(model.parameters()), zero=3
    )
    return shardir.PassManager.parse("auto-parallel").run(program)


def die_at(point, functions=CALLS):
    calls = itertools.count()

    def fatal(function):
        return lambda *a, **k: (
            os.kill(os.getpid(), signal.SIGKILL) if next(calls) == point else function(*a, **k)
        )

    for owner, name in functions:
        setattr(owner, name, fatal(getattr(owner, name)))


def save_twice(rank, program, folder, victim, point):
    step = Step(program, state=filled(1).state_dict())
    step.save(folder, extras=1)
    step.load_state_dict(filled(2).state_dict())
    if rank == victim:
        die_at(point)
    try:
        step.save(folder, extras=2)
    except ShardirError:
        assert rank != victim


def test_a_kill_during_a_save_leaves_a_whole_checkpoint(program, tmp_path):
    reader = Step(program, state=filled(0).state_dict())
    found = set()
    for victim in range(2):
        for point in itertools.count():
            codes, output = on_ranks(save_twice, program, tmp_path, victim, point, check=False)
            version = reader.load(tmp_path)
            torch.testing.assert_close(reader.full_state_dict(), filled(version).state_dict())
            assert codes[1 - victim] == 0 and codes[victim] in (0, -signal.SIGKILL), output
            if codes[victim] == 0:
                break
            found.add((victim, version))
    assert found == {(0, 1), (0, 2), (1, 1)}
    assert len(list(tmp_path.iterdir())) == 4


def export_twice(rank, program, folder, sizes, point):
    step = Step(program, state=filled(1).state_dict())
    step.save_pretrained(folder, max_shard_size=sizes[0])
    step.load_state_dict(filled(2).state_dict())
    if rank == 0:
        die_at(point, ((os, "replace"), (os, "rename")))
    try:
        step.save_pretrained(folder, max_shard_size=sizes[1])
    except ShardirError:
        assert rank == 1


@pytest.mark.sampled(count=1, keep=["sizes0"])
@pytest.mark.parametrize("sizes", [(20, 20), (20, 1000), (1000, 20)])
def test_a_kill_during_an_export_leaves_the_old_or_the_new_weights(program, tmp_path, sizes):
    reader = Step(program, state=filled(0).state_dict())
    found = []
    for point in itertools.count():
        codes, _ = on_ranks(export_twice, program, tmp_path, sizes, point, check=False)
        reader.load(tmp_path)
        weights = reader.full_state_dict()
        found.append(int(weights["a"][0]))
        torch.testing.assert_close(weights, filled(found[-1]).state_dict())
        if codes[0] == 0:
            break
    assert found == sorted(found) and (found[0], found[-1]) == (1, 2)
    assert len(list(tmp_path.iterdir())) == (3 if sizes[1] == 20 else 1)


def lose_rank_1(rank, program, folder, hangs):
    step = Step(program, state=filled(1).state_dict(), timeout=5)
    step(ONES)
    if rank == 1:
        while hangs and not (folder / "gave up").exists():
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ShardirError):
        step(ONES)
    (folder / "gave up").touch()


@pytest.mark.parametrize("hangs", [False, True])
def test_a_rank_that_is_lost_during_a_step_is_an_error(hangs, program, tmp_path):
    codes, output = on_ranks(lose_rank_1, program, tmp_path, hangs, check=False)
    assert codes == [0, -signal.SIGKILL], output
