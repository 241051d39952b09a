"""Optimizers, clipping, precision and loss scaling."""

from functools import partial

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh
from shardir.dialects.module import states_of
from tests.frontend.models import Probe, batch
from tests.parity import assert_close, assert_parity, seeded, sgd


def with_every_kind_of_parameter():
    model = Probe(
        lambda m, y: m.tied(m.frozen(y).tanh()) * m.left_out, left_out=nn.Parameter(torch.ones(8))
    )
    model.tied, model.frozen, model.unused = (
        nn.Linear(8, 8),
        nn.Linear(8, 8).requires_grad_(False),
        nn.Linear(2, 2),
    )
    model.tied.weight = model.layer.weight
    return model


def in_groups(kind, model):
    named = [
        (name, parameter) for name, parameter in model.named_parameters() if name != "left_out"
    ]
    biases, others = (
        [p for name, p in named if name.endswith("bias") == wanted] for wanted in (True, False)
    )
    return kind(
        [{"params": others}, {"params": biases, "lr": 0.03, "weight_decay": 0}],
        lr=0.01,
        weight_decay=0.1,
    )


@pytest.mark.parametrize(
    "kind",
    [
        partial(torch.optim.SGD, momentum=0.9, dampening=0.1),
        partial(torch.optim.SGD, momentum=0.5, nesterov=True, maximize=True),
        partial(torch.optim.Adam, betas=(0.5, 0.6), eps=1e-4, amsgrad=True),
        partial(torch.optim.AdamW, eps=1e-4),
    ],
)
def test_groups_with_tied_frozen_and_unused_parameters(kind):
    step = assert_parity(
        with_every_kind_of_parameter, batch, Mesh(dp=2), optimizer=partial(in_groups, kind), plan={}
    )
    assert {state.of for state in states_of(step.program.module).values()} == {
        *(None, "layer.weight", "layer.bias", "tied.bias")
    }


@pytest.mark.parametrize("limit", [1e-3, 100, float("inf")])
def test_clipping(limit):
    assert_parity(Probe, batch, Mesh(dp=2), plan={}, clip_grad_norm=limit)


def test_loss_scaling_skips_a_step_that_overflows_and_halves_the_scale():
    model, reference, x = seeded(Probe), seeded(Probe), batch()
    step = shardir.parallelize(
        model, x, Mesh(dp=2), optimizer=sgd(model), precision="fp16", plan={}
    )
    poisoned = x.index_fill(0, torch.tensor([3]), 1e9)
    step(poisoned)
    assert [float(step.local_state(rank)["loss_scale"]) for rank in range(2)] == [2.0**15] * 2
    assert_close(step.full_state_dict(), dict(reference.state_dict()), rtol=0, atol=0)
    step(x)
    reference(x).backward()
    assert_close(
        step.grad_norm, nn.utils.get_total_norm([p.grad for p in reference.parameters()]), rtol=1e-2
    )
    moved = (reference.layer.weight - step.full_state_dict()["layer.weight"]) / 0.1
    assert_close(moved, reference.layer.weight.grad, rtol=1e-2, atol=2e-4)


def test_loss_scale_grows(monkeypatch):
    monkeypatch.setattr("shardir.frontend.training.update.GROWTH_INTERVAL", 2)
    model, scales = Probe(), []
    step = shardir.parallelize(
        model, batch(), Mesh(dp=2), optimizer=sgd(model), precision="fp16", plan={}
    )
    for _ in range(3):
        step(batch())
        scales.append(float(step.local_state(0)["loss_scale"]))
    assert scales == [2.0**16, 2.0**17, 2.0**17]


def test_a_buffer_that_the_model_widens_keeps_its_digits():
    model, x = Probe(buffer_angles=torch.rand(8)), batch()
    model.forward = lambda x: (
        model.layer(x + model.buffer_angles),
        model.buffer_angles[None].float() * 1000,
    )
    angles = model.buffer_angles.clone()
    output, widened = shardir.parallelize(model, x, Mesh(dp=2), precision="bf16")(x)
    assert output.dtype == torch.bfloat16 and torch.equal(widened, angles[None] * 1000)
