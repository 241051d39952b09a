"""Ranks that combine live tensors with values of their own get the one-device result, or all raise."""

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh, ShardirError
from tests.launcher import on_ranks
from tests.parity import seeded
from tests.test_live_identity import (
    a_shared_trunk,
    a_shared_trunk_with_another_optimizer,
    aliases_from_before,
    sgd,
)
from tests.test_replayed_dropout import check_replays
from tests.twins import assert_as_eager, mlp, rows, train


def one_optimizer_over_several_models(distribute):
    models = nn.Sequential(*(distribute(nn.Linear(6, 6)) for _ in range(4)), nn.Linear(6, 2))
    optimizer = sgd(models)
    yield from (train(models, optimizer, turn) for turn in range(2))
    yield from models.parameters()


def an_average_among_the_extras(folder):
    model = shardir.distribute(mlp(), Mesh(dp=2), zero=3)
    average = 0.5 * model[0].weight.data
    shardir.save(folder, model, extras={"average": [average]})
    assert torch.equal(shardir.load(folder, model)["average"][0], average.full_tensor())


def a_copy_of_a_stages_weights():
    model = shardir.distribute(mlp(), Mesh(pp=2))
    model(rows())  # the first call puts the weights on their stages
    assert any(weight.to_local().numel() == 0 for weight in model.parameters())
    for weight in model.parameters():
        copy = weight.full_tensor()
        weight.data.zero_()
        assert copy.any()


def right_answers(rank, folder):
    an_average_among_the_extras(folder)
    a_copy_of_a_stages_weights()
    for loop in (
        one_optimizer_over_several_models,
        a_shared_trunk,
        a_shared_trunk_with_another_optimizer,
    ):
        assert_as_eager(loop, zero=1)
    assert_as_eager(aliases_from_before)
    torch.manual_seed(100 + rank)
    check_replays("cpu", Mesh(dp=2))


def test_loops_on_two_processes(tmp_path):
    on_ranks(right_answers, tmp_path)


def a_head_outside_the_model(rank, model):
    seeded(lambda: nn.Linear(4, 2), rank)(model(rows())).sum().backward()


def a_number(rank, model):
    (model(rows()) * (1 + rank)).sum().backward()


def noise_on_a_gradient(rank, model):
    model(rows()).sum().backward()
    model[0].bias.grad.add_(torch.full((8,), float(rank)))


def assigned_data(rank, model):
    model[0].weight.data = torch.full((8, 6), float(rank))


def a_generator_that_one_rank_restores(rank, model):
    for turn in range(2):
        seeded(lambda: model(rows()), 1000 + rank * turn)


def refusals(rank, folder):
    faults = (
        a_head_outside_the_model,
        a_number,
        noise_on_a_gradient,
        a_generator_that_one_rank_restores,
        assigned_data,
    )
    for mesh, plan in ((Mesh(dp=2), "auto"), (Mesh(tp=2), {"0": "colwise", "3": "rowwise"})):
        model = shardir.distribute(mlp(0.5), mesh, plan=plan)
        shardir.save(folder, model)
        for fault in faults:
            model.zero_grad()
            shardir.load(folder, model)
            with pytest.raises(
                ShardirError, match=r"differs between rank 0 and rank 1; .*on every rank"
            ):
                fault(rank, model)
                shardir.save(folder, model)


def test_values_that_differ_between_ranks_are_refused(tmp_path):
    on_ranks(refusals, tmp_path)
