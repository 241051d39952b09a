"""One own loop, run twice: in eager PyTorch, and with `distribute`."""

import torch
from torch import nn

import shardir
from shardir import Mesh
from tests.loops import plain
from tests.parity import assert_close


def mlp(dropout=0.0):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 4))


def rows(turn=0, count=4):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(turn))


def backward(model, turn=0):
    loss = model(rows(turn).to(next(model.parameters()).device)).square().mean()
    loss.backward()
    return loss


def train(model, optimizer, turn=0):
    optimizer.zero_grad()
    loss = backward(model, turn)
    optimizer.step()
    return loss


def assert_as_eager(loop, mesh=None, device="cpu", **options):
    """`loop(distribute)` yields tensors or numbers. It gets the real function once, and once one that only moves."""

    def sharding(model):
        return shardir.distribute(
            model, mesh or Mesh(dp=2), device=device, **{"zero": 3, **options}
        )

    runs = []
    for distribute in (lambda model: model.to(device), sharding):
        torch.manual_seed(0)
        runs.append([plain(value) for value in loop(distribute)])
    assert runs[0] and len(runs[0]) == len(runs[1])
    for index, (expected, actual) in enumerate(zip(*runs, strict=True)):
        assert_close(actual, expected, f"value {index}")
