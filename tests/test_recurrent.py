"""LSTMs, GRUs and RNNs: one op a layer, whatever the length."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh
from tests.parity import (
    assert_close,
    assert_parity,
    assert_same_steps,
    eager_step,
    parallel_step,
    seeded,
    sgd,
)

LAYERS = {
    "lstm": lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, dropout=0.3),
    "projected lstm": lambda: nn.LSTM(4, 6, 2, batch_first=True, proj_size=3),
    "gru": lambda: nn.GRU(4, 6, 2, batch_first=True, bias=False),
    "relu": lambda: nn.RNN(4, 6, batch_first=True, nonlinearity="relu", bidirectional=True),
    "tanh": lambda: nn.RNN(4, 6, 2, batch_first=True, dropout=0.3),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


class Tagger(nn.Module):
    """Its loss reads the outputs and the last states."""

    def __init__(self, layer):
        super().__init__()
        self.entry = nn.Linear(4, 4)
        self.layer = layer

    def forward(self, x):
        y, last = self.layer(self.entry(x))
        states = last if isinstance(last, tuple) else (last,)
        return y.float().sin().mean() + sum(state.float().cos().mean() for state in states)


def tagger(name):
    return lambda: Tagger(LAYERS[name]())


def batch(length=5):
    return torch.randn(3, length, 4)


def train_on_lengths(step, eager, lengths):
    for length in lengths:
        assert_same_steps(step, eager, lambda length=length: batch(length), [length])


@pytest.mark.sampled(count=2, keep=["lstm"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_new_length_compiles_nothing(name):
    step = parallel_step(tagger(name), batch, Mesh(dp=2), rng="exact")
    eager = eager_step(tagger(name))
    train_on_lengths(step, eager, [5, 7])
    compiles = step.compiles
    train_on_lengths(step, eager, [3, 40])
    assert step.compiles == compiles == 2


@pytest.mark.parametrize(
    ("options", "runs"),
    [({}, 1), (dict(recompute="layer"), 2), (dict(memory_limit="1GB"), 2)],
    ids=["plain", "recompute", "memory_limit"],
)
def test_a_layer_runs_again_only_to_save_memory(options, runs, monkeypatch):
    def make():
        return Tagger(nn.GRU(4, 3, batch_first=True))

    step = assert_parity(make, batch, Mesh(dp=1), steps=1, plan={}, **options)
    monkeypatch.setattr(torch, "gru", kernel := Mock(wraps=torch.gru))
    step(batch())
    assert kernel.call_count == runs


class FromState(nn.Module):
    """A frozen layer, whose first state is learned. It takes one sequence at a time too."""

    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(4, 6).requires_grad_(False)
        self.first = nn.Parameter(torch.randn(1, 6))

    def forward(self, x):
        together, _ = self.layer(x, self.first.expand(1, x.shape[1], 6))
        alone, _ = self.layer(x[:, 0], self.first)
        return together.sin().mean() + alone.cos().mean()


def test_a_first_state_gets_its_gradient():
    assert_parity(FromState, batch, Mesh(dp=2), steps=2, plan={})


def test_a_gradient_can_be_differentiated_again():
    def penalty(model, x):
        hidden = model.entry(x)
        y, _ = model.layer(hidden)
        return torch.autograd.grad(y.sum(), hidden, create_graph=True)[0].pow(2).sum()

    def make():
        return Tagger(nn.GRU(4, 3, batch_first=True))

    assert_parity(make, lambda: batch(2), Mesh(dp=2), steps=1, plan={}, loss=penalty)


def own_loop_results(model, autocast):
    optimizer = sgd(model)
    losses = []
    for length in (5, 7, 9):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            loss = model(seeded(lambda length=length: batch(length)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(loss.detach()))
    return losses


@pytest.mark.sampled(count=1)
@pytest.mark.parametrize("name", ["gru", "relu", "projected lstm"])
@pytest.mark.parametrize("autocast", [False, True])
def test_own_loop(name, autocast):
    expected = own_loop_results(seeded(tagger(name)), autocast)
    model = shardir.distribute(seeded(tagger(name)), Mesh(dp=2), zero=3)
    tolerance = dict(rtol=torch.finfo(torch.bfloat16).eps) if autocast else {}
    assert_close(own_loop_results(model, autocast), expected, **tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        (Mesh(dp=4), dict(zero=3)),
        (Mesh(tp=2), {}),
        (Mesh(cp=2), {}),
        (Mesh(pp=2), dict(microbatches=3, schedule="zero-bubble")),
        (Mesh(dp=2), dict(recompute="layer")),
        (Mesh(dp=2), dict(backend="inductor")),
    ],
    ids=str,
)
def test_goes_with_other_options(mesh, options):
    assert_parity(tagger("gru"), batch, mesh, steps=2, **options)


@pytest.mark.slow
def test_low_precision():
    step = parallel_step(tagger("gru"), batch, Mesh(dp=2), precision="bf16")
    x = seeded(batch)
    assert_close(step(x), eager_step(tagger("gru"))(x), rtol=torch.finfo(torch.bfloat16).eps)


def test_a_saved_program_runs():
    model = seeded(tagger("gru"))
    x = seeded(batch)
    text = str(shardir.export(model, x, Mesh(dp=2)))
    assert text.count("aten.recurrence(") == 2
    step = shardir.Step(shardir.Program.parse(text), state=model.state_dict())
    assert_close(step(x), model(x))
