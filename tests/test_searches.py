"""Searches end in time, skip what cannot win, and leave decisions that a restart can use."""

import json
import os
import shutil
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, PassManager, ShardirError
from shardir.dialects.fingerprint import fingerprint
from shardir.dialects.settings import options_of
from shardir.passes.budget.fitting import Fitter
from shardir.passes.cost import estimate
from shardir.passes.order import PIPELINE
from shardir.passes.planning import search
from shardir.passes.planning.bounds import StateFootprint
from shardir.passes.searching import decisions, effort, questions
from shardir.session.meshes import triage
from shardir.session.meshes.bounds import Bounds
from shardir.session.meshes.candidates import data_parallel
from shardir.support import disk_cache, progress
from shardir.support.disk_cache import DiskCache
from tests.launcher import on_processes
from tests.models import llama
from tests.parity import adamw, assert_parity, seeded
from tests.user_passes import Negated
from tests.zoo import text

LIMIT = 45_000_000
"""For `Deep` on four ranks, this takes ZeRO."""


class Deep(nn.Module):
    def __init__(self, width=512):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(2)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x.square().mean()


def lazy_step(rows=2048, lr=1e-3):
    with shardir.lazy_init():
        model = Deep()
    batch = torch.empty(rows, 512, device="meta")
    return dict(model=model, batch=batch, optimizer=torch.optim.AdamW(model.parameters(), lr=lr))


def compiled(mesh=None, rows=2048, lr=1e-3, **options):
    options = {"memory_limit": LIMIT, "plan": "megatron"} | options
    program = shardir.export(mesh=mesh or Mesh(dp=4), **lazy_step(rows, lr), **options)
    return PassManager(PIPELINE).run(program)


@contextmanager
def searches():
    """Gives a list that gets the name of each search that really runs."""
    names = []

    def noting(name, seconds):
        names.append(name)
        return effort.searching(name, seconds)

    with mock.patch.object(decisions, "searching", noting):
        yield names


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDIR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


# Bounds and time limits


def test_stages_whose_state_cannot_fit_are_not_compiled():
    with mock.patch.object(search, "compile_trial", wraps=search.compile_trial) as trial:
        program = compiled()
    assert 0 not in {call.args[2].zero for call in trial.call_args_list}
    assert options_of(program.module).zero and estimate(program.module).peak_bytes <= LIMIT


@pytest.mark.slow
def test_fit_memory_takes_the_choice_that_the_planner_has_made():
    with mock.patch.object(Fitter, "fit", autospec=True, side_effect=Fitter.fit) as fit:
        program = compiled(zero=3, rows=8192, memory_limit=60_000_000, offload=[])
    assert fit.call_count == 1 and shardir.ir.record_of(program.module).savings


@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_bounds_lie_below_the_predictions(precision):
    model = seeded(llama)
    cluster = {"base": "h100", "launch": 0, "latency": 0, "node_size": 2}
    options = dict(optimizer=adamw(model), precision=precision, cluster=cluster)
    program = shardir.export(model, text(), data_parallel(4), **options)
    PassManager(PIPELINE.before("plan")).run(program)
    bounds, footprint = Bounds(program.module), StateFootprint(program.module)
    ranking = shardir.rank_meshes(model, text(), 4, **options)
    assert len(ranking) >= 4
    for each in ranking:
        assert 0 < bounds.seconds(each.mesh) <= each.seconds
        assert 0 < footprint.least_bytes(each.mesh, each.zero) <= each.peak_bytes


def test_without_time_the_plan_still_fits():
    program = compiled(Mesh(dp=2, tp=2), plan="auto", time_limit=0)
    assert estimate(program.module).peak_bytes <= LIMIT
    assert "best plan so far" in str(program.report())


@pytest.mark.slow
def test_without_time_the_first_mesh_that_fits_stands():
    ranking = shardir.rank_meshes(devices=4, **lazy_step(), memory_limit=LIMIT, time_limit=0)
    assert len(ranking) == 1 and ranking[0].peak_bytes <= LIMIT
    assert any("time_limit" in why for why in ranking.refused.values())


def test_a_candidate_is_dropped_midway_once_there_is_an_answer_and_no_time():
    with effort.searching("outer", 0) as outer, effort.searching("inner", 60):
        program = compiled(memory_limit=None)
        outer.best_seconds = 1.0
        with pytest.raises(effort.OutOfTime):
            PassManager("verify-sharding").run(program)


@pytest.mark.slow
def test_a_large_model_is_not_compiled_for_meshes_that_cannot_win(monkeypatch):
    options = dict(devices=4, cluster={"base": "h100", "node_bandwidth": 1e9}, plan="megatron")
    whole = shardir.rank_meshes(**lazy_step(1 << 16), **options)
    monkeypatch.setattr(triage, "SMALL_OPS", 0)
    pruned = shardir.rank_meshes(**lazy_step(1 << 16), **options)
    assert pruned[0] == whole[0] and len(pruned) < len(whole)
    assert any("cannot be the fastest" in why for why in pruned.refused.values())


def test_a_search_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.001)
    monkeypatch.delenv("SHARDIR_PROGRESS", raising=False)
    shardir.rank_meshes(devices=2, **lazy_step(), max_pp=1, plan="megatron")
    assert "choosing a mesh: Mesh(pp=1, dp=2, tp=1), " in (shown := capsys.readouterr().err)
    assert "of 2; planning: plan 1" in shown


@pytest.mark.parametrize("value", [-1, float("nan"), "soon", True])
def test_a_bad_time_limit_is_refused(value):
    with pytest.raises(ShardirError, match="time_limit must be a number of seconds"):
        compiled(time_limit=value)


# The cache


def test_a_restart_gets_the_same_program_without_a_search(cache):
    start = partial(compiled, Mesh(dp=2, tp=2), 8192, zero=3, memory_limit=72_000_000)
    first = seeded(start)
    assert shardir.ir.record_of(first.module).savings
    with searches() as names:
        second = seeded(start)
        seeded(partial(start, lr=0.5), 7)
    assert not names and fingerprint(second.module) == fingerprint(first.module)


@pytest.mark.slow
def test_a_ranking_is_cached(cache):
    rank = partial(shardir.rank_meshes, devices=2, max_pp=1, plan="megatron")
    first = rank(**lazy_step())
    with searches() as names:
        second = rank(**lazy_step())
    assert not names and (second, second.options) == (first, first.options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        dict(rows=2044),
        dict(memory_limit=LIMIT + 1),
        dict(cluster="a100"),
        dict(mesh=Mesh(dp=8)),
        dict(time_limit=20),
        dict(passes={"lowered": "cse"}),
    ],
    ids=str,
)
def test_another_question_gets_a_new_search(cache, change):
    compiled(zero=3)
    with searches() as names:
        compiled(zero=3, **change)
    assert "planning" in names


def test_other_code_gets_a_new_search(cache, monkeypatch):
    compiled(memory_limit="1GB")
    monkeypatch.setattr(questions, "_own_code", lambda: "a later version")
    with searches() as names:
        compiled(memory_limit="1GB")
    assert "planning" in names


def test_nothing_is_stored_of_trials_that_ran_a_users_pass(cache):
    compiled(memory_limit="1GB", passes={"lowered": [Negated()]})
    assert not cache.exists()


def test_0_turns_the_cache_off(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert os.environ["SHARDIR_CACHE"] == "0" and DiskCache.of_user() is None
    monkeypatch.delenv("SHARDIR_CACHE")
    DiskCache.of_user().put(KEYS[0], 1)
    assert len(list((tmp_path / "shardir").iterdir())) == 1


KEYS = [f"{number:064x}" for number in range(6)]
DAMAGES = {
    "cut off": lambda text: text[: len(text) // 2],
    "empty": lambda text: b"",
    "another value": lambda text: text.replace(b'"zero": 1', b'"zero": 3'),
    "no text": lambda text: b"\xff\x00" * 9,
    "other JSON": lambda text: b"[1]",
    "too deep": lambda text: b"[" * 100_000,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_missing(tmp_path, damage):
    folder = DiskCache(tmp_path)
    folder.put(KEYS[0], {"zero": 1})
    assert folder.get(KEYS[0]) == {"zero": 1}
    (path,) = tmp_path.iterdir()
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert folder.get(KEYS[0]) is None
    folder.put(KEYS[0], {"zero": 1})
    assert folder.get(KEYS[0]) == {"zero": 1}


def test_an_entry_holds_only_under_its_own_key(tmp_path):
    DiskCache(tmp_path).put(KEYS[0], 1)
    (path,) = tmp_path.iterdir()
    shutil.copy(path, str(path).replace(KEYS[0], KEYS[1]))
    assert DiskCache(tmp_path).get(KEYS[1]) is None


def test_a_folder_that_cannot_be_made_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    folder = DiskCache(tmp_path / "file" / "cache")
    folder.put(KEYS[0], 1)
    assert folder.get(KEYS[0]) is None


@pytest.mark.parametrize("bound", [("MAX_ENTRIES", 3), ("MAX_BYTES", 3500)])
def test_the_least_recently_used_entries_go_and_other_files_stay(tmp_path, monkeypatch, bound):
    monkeypatch.setattr(disk_cache, *bound)
    (mine := tmp_path / "notes.json").write_text("mine")
    os.utime(mine, (0, 0))
    folder = DiskCache(tmp_path)
    for age, key in enumerate(KEYS, start=1):
        folder.put(key, "x" * 1000)
        os.utime(tmp_path / f"decision-{key}.json", (age, age))
        folder.get(KEYS[0])
    assert [key for key in KEYS if folder.get(key)] == [KEYS[0], *KEYS[-2:]] and mine.exists()


def _share_one_folder(folder):
    is_first = os.environ["RANK"] == "0"
    shared = DiskCache(folder / "busy")
    for turn in range(100):
        shared.put(KEYS[0], [turn] * 1000)
        assert len(set(shared.get(KEYS[0]))) == 1

    def slowly(*arguments, compile_trial=search.compile_trial):
        time.sleep(6)
        return compile_trial(*arguments)

    os.environ["SHARDIR_CACHE"] = str(folder / os.environ["RANK"])
    train = partial(assert_parity, partial(Deep, 8), lambda: torch.randn(4, 8), Mesh(dp=2), 1)
    for expected in (is_first, False):
        with searches() as names, mock.patch.object(search, "compile_trial", slowly):
            train(memory_limit="1GB", timeout=4)
        assert bool(names) == expected


@pytest.mark.slow
def test_only_rank_0_searches_and_the_others_outwait_their_timeout(tmp_path):
    on_processes(_share_one_folder, tmp_path)
    entries = [json.loads(path.read_text()) for path in (tmp_path / "0").iterdir()]
    assert entries and not (tmp_path / "1").exists()
