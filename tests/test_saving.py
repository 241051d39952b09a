"""A save never costs the checkpoint that is already in the folder."""

import errno
import fcntl
import itertools
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from shardir import Mesh, ShardirError
from shardir.checkpoint import lock, writing
from shardir.checkpoint.chunks import tiles
from tests.models import Words, words
from tests.parity import assert_close, parallel_step

EXACTLY = {"rtol": 0, "atol": 0}
CHANGES = ("fsync", "replace", "rename", "unlink", "scandir")


def build():
    return parallel_step(Words, words, Mesh(dp=2), zero=3, plan="megatron")


@pytest.fixture(scope="module")
def step():
    return build()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def random_tiling(rng, offsets, sizes):
    dims = [dim for dim, size in enumerate(sizes) if size > 1]
    if not dims or rng.random() < 0.25:
        return [(tuple(offsets), tuple(sizes))]
    dim = rng.choice(dims)
    cut = rng.randrange(1, sizes[dim])
    first, second, start = list(sizes), list(sizes), list(offsets)
    first[dim], second[dim], start[dim] = cut, sizes[dim] - cut, offsets[dim] + cut
    return random_tiling(rng, offsets, first) + random_tiling(rng, start, second)


def test_the_tiling_check_agrees_with_counting_each_element():
    rng, verdicts = random.Random(0), []
    for _ in range(500):
        shape = tuple(rng.randrange(1, 6) for _ in range(rng.randrange(4)))
        boxes = random_tiling(rng, [0] * len(shape), shape)
        _, sizes = boxes.pop(rng.randrange(len(boxes)))
        for _ in range(
            rng.choice([0, 1, 1, 1, 2])
        ):  # moved once, a box leaves the volume as it was
            boxes.append(
                (
                    tuple(rng.randint(0, n - size) for n, size in zip(shape, sizes, strict=True)),
                    sizes,
                )
            )
        counts = torch.zeros(shape)
        for offsets, sizes in boxes:
            counts[
                tuple(
                    slice(start, start + size) for start, size in zip(offsets, sizes, strict=True)
                )
            ] += 1
        verdicts.append(tiles(shape, boxes))
        assert verdicts[-1] == bool((counts == 1).all()), (shape, boxes)
    assert 100 < sum(verdicts) < 400
    assert (
        tiles((0, 3), [])
        and not tiles((2,), [((1,), (2,))])
        and not tiles((2,), [((0, 0), (2, 1))])
    )


def shifted(piece):
    return piece._replace(offsets=tuple(max(offset - 1, 0) for offset in piece.offsets))


@pytest.mark.parametrize(
    "fault", [lambda p: p[1:], lambda p: p + p[:1], lambda p: [*map(shifted, p)]]
)
def test_a_save_with_a_gap_or_an_overlap_is_not_published(step, tmp_path, monkeypatch, fault):
    step.save(tmp_path)
    before, own_pieces = contents(tmp_path), writing._own_pieces
    monkeypatch.setattr(writing, "_own_pieces", lambda *args: fault(list(own_pieces(*args))))
    with pytest.raises(ShardirError, match=r"do not cover '.*' .*exactly once"):
        step.save(tmp_path)
    assert contents(tmp_path) == before


@pytest.fixture
def gate(monkeypatch):
    """Holds every save before its first write, until it is set."""
    event, write = threading.Event(), writing.Writers.write
    monkeypatch.setattr(writing.Writers, "write", lambda *args: (event.wait(60), write(*args))[1])
    yield event
    event.set()


def test_a_second_saver_is_refused_and_the_first_ends_whole(step, tmp_path, gate):
    other = build()
    other(words())
    future = step.save(tmp_path, extras="first", background=True)
    for second in (
        other.save,
        other.save_pretrained,
        lambda path: other.save(path, background=True),
    ):
        with pytest.raises(ShardirError, match="another save is writing to"):
            second(tmp_path)
    gate.set()
    future.result()
    assert other.load(tmp_path) == "first"
    assert_close(other.full_state_dict(), step.full_state_dict(), **EXACTLY)


def test_a_killed_saver_frees_the_lock_even_if_its_worker_lives_on(step, tmp_path):
    code = """if True:
        import os, pathlib, sys
        from shardir.checkpoint.lock import locked
        with locked(pathlib.Path(sys.argv[1])):
            if os.fork() == 0:
                print(flush=True)
            sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as saver:
        saver.stdout.readline()
        with pytest.raises(ShardirError, match="another save is writing to"):
            step.save_pretrained(tmp_path)
        saver.kill()
        saver.wait()
        step.save(tmp_path, extras=1)
    assert step.load(tmp_path) == 1 and not (tmp_path / lock.NAME).exists()


@contextmanager
def interrupted_by(rival, point):
    """Runs `rival` just before the block's change number `point` to the file system. Gives whether it got that far."""
    calls, reached = itertools.count(), []

    def watched(function):
        def change(*arguments, **options):
            if next(calls) == point:
                reached.append(rival())
            return function(*arguments, **options)

        return change

    with mock.patch.multiple(os, **{name: watched(getattr(os, name)) for name in CHANGES}):
        yield reached


@pytest.mark.parametrize("method", ["save", "save_pretrained"])
def test_two_savers_without_locks_leave_the_whole_of_one(step, tmp_path, monkeypatch, method):
    monkeypatch.setattr(
        fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    )
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rival, reader = build(), build()
    rival(words())
    options = {"max_shard_size": 1500} if method == "save_pretrained" else {}
    states = [each.full_state_dict() for each in (step, rival)]
    outcomes = set()
    for point in itertools.count():
        errors = ""
        with interrupted_by(partial(getattr(rival, method), tmp_path, **options), point) as reached:
            try:
                getattr(step, method)(tmp_path, **options)
            except ShardirError as error:
                errors = str(error)
        assert not errors or "at the same time and finished first" in errors
        reader.load(tmp_path)
        found = reader.full_state_dict()
        (winner,) = (
            i
            for i, state in enumerate(states)
            if all(torch.equal(found[k], state[k]) for k in state)
        )
        outcomes.add((bool(errors), winner))
        if not reached:
            break
    assert outcomes == {(True, 1), (False, 1), (False, 0)}
    assert not list(tmp_path.glob("*.tmp"))


def test_savers_that_race_without_locks_always_leave_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # as where each node has locks of its own
    steps, successes = [build(), build()], []

    def keep_saving(index):
        for _ in range(5):
            with suppress(ShardirError):
                steps[index].save(tmp_path, extras=index)
                successes.append(index)

    for _ in range(4):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(keep_saving, range(2)))
        assert steps[0].load(tmp_path) in successes
        successes.clear()


def test_closing_waits_for_a_background_save_and_frees_its_thread(step, tmp_path, gate):
    future = step.save(tmp_path, background=True)
    threading.Timer(0.1, gate.set).start()
    step._session.checkpointer.close()
    assert future.done() and not any(
        thread.name.startswith("shardir-save") for thread in threading.enumerate()
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_another_programs_metadata_is_not_replaced(step, tmp_path):
    step.save(tmp_path / "once ours")
    for name in ("torch", "once ours"):
        dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / name)
    (tmp_path / "text").mkdir()
    (tmp_path / "text/.metadata").write_text("version=1")
    for folder in tmp_path.iterdir():
        before = contents(folder)
        with pytest.raises(ShardirError, match=r"\.metadata was not written by shardir"):
            step.save(folder)
        assert contents(folder) == before


def test_a_damaged_checkpoint_of_ours_is_replaced(step, tmp_path):
    step.save(tmp_path)
    (tmp_path / ".metadata").write_bytes(b"")
    step.save(tmp_path, extras=2)
    assert step.load(tmp_path) == 2


def test_an_export_that_is_newer_than_the_checkpoint_is_not_passed_over(tmp_path):
    step = build()
    step.save(tmp_path, extras="saved")
    step.save_pretrained(tmp_path, dtype=torch.bfloat16)
    assert step.load(tmp_path) == "saved"
    older, _ = step.full_state_dict(), step(words())
    newer = step.full_state_dict()
    step.save_pretrained(tmp_path)
    os.utime(tmp_path / "model.safetensors", (0, 0))
    with pytest.raises(
        ShardirError, match=r"load .*\.metadata for the checkpoint, or .*model\.safetensors for the"
    ):
        step.load(tmp_path)
    for file, weights in (("model.safetensors", newer), (".metadata", older)):
        step.load(tmp_path / file)
        assert_close(step.full_state_dict(), weights, **EXACTLY)
    step.save(tmp_path, extras="saved again")
    assert step.load(tmp_path) == "saved again"


def test_weights_that_another_program_wrote_later_are_not_passed_over(step, tmp_path):
    step.save(tmp_path)
    os.utime(tmp_path / ".metadata", (0, 0))
    save_file({"gain": torch.zeros(10)}, tmp_path / "model.safetensors")
    with pytest.raises(ShardirError, match="other weights that were written later"):
        step.load(tmp_path)


def test_ranks_meet_on_the_host_between_the_gathers_of_an_export(step, tmp_path, monkeypatch):
    """On a GPU a gather returns at once, so nothing else keeps a rank from queuing them all under one timeout."""
    calls, world = [], step._session.world
    for name in ("whole", "all_gather_object"):
        method = getattr(world, name)
        monkeypatch.setattr(
            world, name, lambda *args, n=name, m=method: (calls.append(n), m(*args))[1]
        )
    step.save_pretrained(tmp_path)
    assert calls.count("whole") == len(load_file(tmp_path / "model.safetensors"))
    assert ("whole", "whole") not in itertools.pairwise(calls)
