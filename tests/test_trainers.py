"""A trainer on a mesh logs and saves what it does on one device."""

import logging

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import Trainer

import shardir
from shardir import Mesh, ShardirError
from tests.launcher import on_processes
from tests.parity import assert_close, torchrun
from tests.trainers import make_trainer, on_mesh, on_one_device, outcome, saved_model

GRID, STAGES = (
    (Mesh(dp=2, tp=2), dict(zero=1, plan="megatron")),
    (Mesh(dp=2, pp=2), dict(microbatches=2)),
)
PAIR = Mesh(dp=2), dict(zero=3)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "placement"),
    [
        *[("plain", STAGES), ("dpo", PAIR), ("grpo+lora", PAIR), slow("sft+lora", GRID)],
        *[slow("plain", GRID), slow("sft", STAGES), slow("dpo+lora", GRID), slow("grpo", GRID)],
    ],
)
def test_a_trainer_matches_one_device(name, placement, tmp_path, caplog):
    expected = on_one_device(name, tmp_path)
    with caplog.at_level(logging.WARNING, "shardir"):
        assert_close(on_mesh(name, tmp_path, *placement), expected)
    assert "op by op" not in caplog.text and "each value of" not in caplog.text


@pytest.mark.slow
def test_bf16_is_autocast(tmp_path):
    expected, exact = (
        on_one_device("sft", tmp_path, bf16=bf16, max_steps=1)["grad_norm 1"]
        for bf16 in (True, False)
    )
    actual = on_mesh("sft", tmp_path, *PAIR, bf16=True, max_steps=1)["grad_norm 1"]
    assert abs(actual - exact) > 1e-5 * exact
    assert_close(actual, expected, rtol=torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("name", ["sft+lora", slow("plain"), slow("dpo"), slow("grpo")])
def test_two_processes_train_and_resume_on_another_mesh(name, tmp_path):
    (folder := tmp_path / name).mkdir()
    torch.save(on_one_device(name, folder), folder / "expected.pt")
    output = torchrun("tests.trainers", 2, tmp_path, name, timeout=900)
    assert output.count(f"passed {name}") == 2
    assert output.count("'train_runtime'") == (1 if name == "grpo" else 2)  # only rank 0 logs


class OwnLoader(Trainer):
    """Makes its loader itself and seeds it by the process, as several of TRL's trainers do."""

    def get_train_dataloader(self):
        return DataLoader(
            self.train_dataset,
            self.args.train_batch_size,
            shuffle=True,
            collate_fn=self.data_collator,
            generator=torch.Generator().manual_seed(self.args.process_index),
        )


def with_own_loader(folder, rows_per_device):
    trainer = make_trainer("plain", str(folder / "model"), folder / "run", rows_per_device)
    trainer.__class__ = OwnLoader
    return trainer


def match_with_own_loader(folder):
    trainer = shardir.distribute_trainer(with_own_loader(folder, 2), Mesh(dp=2))
    assert_close(outcome(trainer), torch.load(folder / "expected.pt"))


@pytest.mark.slow
def test_a_loader_that_a_subclass_seeds_by_the_process_is_rank_0s_on_every_rank(tmp_path):
    saved_model(tmp_path / "model")
    torch.save(outcome(with_own_loader(tmp_path, 4)), tmp_path / "expected.pt")
    on_processes(match_with_own_loader, tmp_path)


@pytest.mark.parametrize("conflict", ["fsdp", "deepspeed"])
def test_other_sharding_is_refused(conflict, tmp_path):
    trainer = make_trainer("plain", saved_model(tmp_path), tmp_path, 2)
    setattr(trainer.args, conflict, "set")
    with pytest.raises(ShardirError, match=f"has {conflict} set.*zero="):
        shardir.distribute_trainer(trainer, Mesh(dp=2))


@pytest.mark.parametrize("dispatch_batches", [None, False])
def test_a_streams_short_last_batch_counts_as_on_one_device(dispatch_batches, tmp_path):
    def make(rows_per_device):
        config = dict(dispatch_batches=dispatch_batches)
        return make_trainer(
            "plain", saved_model(tmp_path), tmp_path, rows_per_device, accelerator_config=config
        )

    stock = make(4)
    stream = stock.eval_dataset.to_iterable_dataset()
    expected = stock.evaluate(stream)["eval_loss"]
    assert (expected == pytest.approx(stock.evaluate()["eval_loss"])) == (dispatch_batches is None)
    assert_close(
        shardir.distribute_trainer(make(2), Mesh(dp=2)).evaluate(stream)["eval_loss"], expected
    )


@pytest.mark.parametrize(
    "name", ["transformers.Trainer._save_rng_state", "trl.trainer.utils._ChunkedLogProbFunction"]
)
def test_a_private_name_that_is_gone_is_refused(name, tmp_path, monkeypatch):
    trainer = make_trainer("plain", saved_model(tmp_path), tmp_path, 2)
    monkeypatch.delattr(name)
    with pytest.raises(
        ShardirError, match=f"has no .*{name.rpartition('.')[2]}, which shardir depends on"
    ):
        shardir.distribute_trainer(trainer, Mesh(dp=2))
