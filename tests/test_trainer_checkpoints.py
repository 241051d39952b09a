"""A trainer's checkpoint is whole or passed over, and never resumes with a new optimizer in silence."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

import shardir
from shardir import Mesh, ShardirError, ShardirWarning
from shardir.tools import unshard
from tests.launcher import on_processes
from tests.parity import ROOT, assert_close
from tests.trainers import CASES, make_trainer, outcome

RELEASED = ROOT / "tests/fixtures/v1/trainers"
MODEL = str(RELEASED / "model")
SAVING = dict(save_steps=1, save_strategy="steps")


def stock(folder, name="plain", **arguments):
    return make_trainer(name, MODEL, folder, 4, **arguments)


def distributed(folder, name="plain", **arguments):
    return shardir.distribute_trainer(
        make_trainer(name, MODEL, folder, 2, **arguments), Mesh(dp=2), zero=3
    )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The folder of a distributed run with a checkpoint at each of its three steps, and the stock trainer's outcome."""
    folder = tmp_path_factory.mktemp("finished")
    distributed(folder / "run", **SAVING).train()
    return folder / "run", outcome(stock(folder / "stock"))


@pytest.fixture
def run(finished, tmp_path):
    return Path(shutil.copytree(finished[0], tmp_path / "run"))


@pytest.mark.parametrize("name", ["plain", pytest.param("sft+lora", marks=pytest.mark.slow)])
def test_a_checkpoint_of_the_first_release_resumes(name, tmp_path):
    expected = outcome(stock(tmp_path / "stock", name, **CASES[name]))
    resumed = distributed(tmp_path / "run", name, **CASES[name])
    assert_close(
        outcome(resumed, resume_from_checkpoint=str(RELEASED / name / "checkpoint-2")), expected
    )


def test_without_shardir_an_error_says_how_to_convert_and_then_the_run_goes_on(finished, run):
    checkpoint = str(run / "checkpoint-2")
    with pytest.raises(
        RuntimeError, match=r"optimizer state is sharded.*python -m shardir\.tools\.unshard"
    ):
        stock(run).train(resume_from_checkpoint=checkpoint)
    unshard.main([checkpoint])
    assert_close(outcome(stock(run), resume_from_checkpoint=checkpoint), finished[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "optim"), [("plain", "adafactor"), ("plain", "sgd"), ("sft+lora", "adamw_torch")]
)
def test_other_optimizers_and_adapters_convert(name, optim, tmp_path):
    expected = outcome(stock(tmp_path / "stock", name, optim=optim))
    distributed(tmp_path, name, optim=optim, **SAVING).train()
    unshard.main([checkpoint := str(tmp_path / "checkpoint-2")])
    assert_close(
        outcome(stock(tmp_path, name, optim=optim), resume_from_checkpoint=checkpoint), expected
    )


def test_a_checkpoint_without_optimizer_state_is_refused(run):
    shutil.rmtree(run / "checkpoint-3/shardir")
    with pytest.raises(ShardirError, match=r"no optimizer state.*save_only_model=True"):
        distributed(run).train(resume_from_checkpoint=True)
    with pytest.warns(ShardirWarning, match="would start again"):
        distributed(run, save_only_model=True).train(resume_from_checkpoint=True)


def test_resuming_passes_over_folders_that_a_kill_cut_short(finished, run):
    (run / "checkpoint-4").mkdir()
    (run / "checkpoint-3/trainer_state.json").write_text('{"global_st')
    (run / "checkpoint-2/checkpoint-is-incomplete.txt").touch()
    (run / "checkpoint-2/model.safetensors").write_bytes(b"")
    trainer = distributed(run, **SAVING)
    with pytest.raises(ShardirError, match="checkpoint-3 is no whole checkpoint"):
        trainer.train(str(run / "checkpoint-3"))
    assert_close(outcome(trainer, resume_from_checkpoint=True), finished[1])
    assert trainer.whole_checkpoint(True) == str(run / "checkpoint-3")


def test_a_kill_while_a_checkpoint_is_replaced_leaves_the_old_one(finished, run, monkeypatch):
    shutil.rmtree(run / "checkpoint-2")
    shutil.rmtree(run / "checkpoint-3")
    (run / "checkpoint-1/notes.txt").write_text("the user's")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("transformers.Trainer._save_scaler", lambda *_: 1 / 0)
        distributed(run, learning_rate=1.0, **SAVING).train()
    trainer = distributed(run)
    assert_close(outcome(trainer, resume_from_checkpoint=True), finished[1])
    trainer.state.global_step = 1
    trainer._save_checkpoint(trainer.model, None)
    assert [path.name for path in run.glob("*checkpoint*")] == ["checkpoint-1"]
    assert (run / "checkpoint-1/notes.txt").exists()


class Terminate(TrainerCallback):
    """Sends this process SIGTERM, in the event of the step that is given for its rank."""

    def __init__(self, moments):
        self.moment = moments.get(int(os.environ.get("RANK", 0)))

    def reach(self, event, state):
        if (event, state.global_step) == self.moment:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.01)

    def on_substep_end(self, args, state, control, **_):
        self.reach("between microbatches", state)

    def on_pre_optimizer_step(self, args, state, control, **_):
        self.reach("before the update", state)

    def on_step_end(self, args, state, control, **_):
        self.reach("after the update", state)


PREEMPTED = dict(enable_jit_checkpoint=True, max_steps=5, gradient_accumulation_steps=2)
MOMENTS = [
    {0: ("before the update", 0), 1: ("after the update", 1)},
    {1: ("between microbatches", 1)},
    {0: ("after the update", 3)},  # which ends an epoch
]


def preempt_and_resume(folder, expected, cases):
    for index, moments in enumerate(cases):
        trainer = distributed(run := folder / str(index), **PREEMPTED)
        trainer.add_callback(Terminate(moments))
        assert 0 < trainer.train().global_step < PREEMPTED["max_steps"]
        assert [path.name for path in run.glob("checkpoint*")] == [
            f"checkpoint-{trainer.state.global_step}"
        ]
        assert_close(
            outcome(distributed(run, **PREEMPTED), resume_from_checkpoint=True),
            torch.load(expected),
        )


@pytest.fixture
def never_preempted(tmp_path):
    torch.save(outcome(stock(tmp_path / "stock", **PREEMPTED)), tmp_path / "expected.pt")
    return tmp_path / "expected.pt"


@pytest.mark.slow
def test_sigterm_saves_one_whole_step_and_stops(never_preempted, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    preempt_and_resume(tmp_path, never_preempted, MOMENTS[:1])
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize("cases", [MOMENTS[:1], pytest.param(MOMENTS[1:], marks=pytest.mark.slow)])
def test_sigterm_may_reach_the_ranks_at_different_times_or_only_one(
    cases, never_preempted, tmp_path
):
    on_processes(preempt_and_resume, tmp_path, never_preempted, cases, timeout=900)


@pytest.mark.slow
def test_the_best_model_is_loaded_at_the_end(tmp_path):
    best = dict(
        eval_strategy="steps",
        eval_steps=1,
        load_best_model_at_end=True,
        greater_is_better=True,
        **SAVING,
    )
    trainer = distributed(tmp_path / "run", **best)
    assert_close(outcome(trainer), outcome(stock(tmp_path / "stock", **best)))
    assert trainer.state.best_global_step < 3
