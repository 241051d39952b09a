"""How often the ranks of a trainer wait for each other on the host, and that they still notice when they part ways."""

from unittest import mock

import pytest
import torch
from transformers import TrainerCallback

import shardir
from shardir import Mesh, ShardirError
from shardir.comm.connections.control import ControlChannel
from shardir.comm.transports.gloo import GlooGroup
from tests.launcher import on_ranks
from tests.parity import assert_close
from tests.trainers import make_trainer, outcome, saved_model

NEW_TOKENS = 4
MOST_MEETINGS = {"sft": 3, "sft+lora": 3, "plain": 3, "dpo": 4, "grpo": 7 + NEW_TOKENS}
"""One for the batch, and one for each forward and backward pass. Sampling takes three more, and one for each token."""


def spy_on(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


class Counter(TrainerCallback):
    """Counts the rounds of the control channel and the exchanges of objects, from one step's end to the next."""

    def __init__(self, *spies):
        self.spies = spies
        self.totals = []

    def on_step_end(self, *_, **__):
        self.totals.append(sum(spy.call_count for spy in self.spies))


class ReadsOnRank0(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            model.lm_head.weight.sum().item()


class DrawsOnRank0(TrainerCallback):
    def on_log(self, args, state, control, **_):
        if state.is_world_process_zero:
            torch.rand(3)


def distributed(name, folder, zero, *callbacks):
    trainer = make_trainer(name, str(folder / "model"), folder / name, 2, max_steps=4)
    for callback in callbacks:
        trainer.add_callback(callback)
    return shardir.distribute_trainer(trainer, Mesh(dp=2), zero=zero, timeout=120)


def count(rank, folder, cases):
    for name, zero in cases:
        with (
            spy_on(ControlChannel, "post") as rounds,
            spy_on(GlooGroup, "all_gather_object") as exchanges,
        ):
            counter = Counter(rounds, exchanges)
            assert_close(
                outcome(distributed(name, folder, zero, counter)), torch.load(folder / f"{name}.pt")
            )
        assert 0 < counter.totals[-1] - counter.totals[-2] <= MOST_MEETINGS[name], (
            name,
            counter.totals,
        )


def count_and_part_ways(rank, folder, cases):
    count(rank, folder, cases)
    with pytest.raises(ShardirError, match=r"rank 0 is in .*sum.*, rank 1 in "):
        distributed("sft", folder, 3, ReadsOnRank0()).train()


def sample_after_draws(rank, folder):
    assert_close(
        outcome(distributed("grpo", folder, 3, DrawsOnRank0())), torch.load(folder / "grpo.pt")
    )


def expect(folder, name, *callbacks):
    trainer = make_trainer(
        name, saved_model(folder / "model"), folder / "stock" / name, 4, max_steps=4
    )
    for callback in callbacks:
        trainer.add_callback(callback)
    torch.save(outcome(trainer), folder / f"{name}.pt")


@pytest.mark.slow
def test_an_sft_step_has_three_meetings(tmp_path):
    expect(tmp_path, "sft")
    on_ranks(count, tmp_path, [("sft", 1)], timeout=900)


@pytest.mark.slow
def test_other_trainers_meet_once_for_each_pass_and_own_code_is_still_checked(tmp_path):
    cases = [("sft+lora", 3), ("plain", 0), ("dpo", 2), ("grpo", 3)]
    for name, _ in cases:
        expect(tmp_path, name)
    on_ranks(count_and_part_ways, tmp_path, cases, timeout=900)


@pytest.mark.slow
def test_the_ranks_follow_draws_that_rank_0_alone_makes(tmp_path):
    expect(tmp_path, "grpo", DrawsOnRank0())
    on_ranks(sample_after_draws, tmp_path, timeout=900)
