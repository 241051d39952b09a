"""What stays fixed during one random program: its models, its optimizers, and how they are sharded."""

import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from shardir import Mesh
from tests.loops import PLAN
from tests.random_loops.knobs import KNOBS

FOR_TWO_RANKS = [
    *(dict(mesh=Mesh(dp=2), zero=zero) for zero in range(4)),
    dict(mesh=Mesh(tp=2), plan=PLAN),
    dict(mesh=Mesh(pp=2)),
]
SIMULATED = [*FOR_TWO_RANKS, dict(mesh=Mesh(dp=1)), dict(mesh=Mesh(dp=2, tp=2), plan=PLAN, zero=3)]
OPTIMIZERS = {
    "AdamW": dict(lr=0.02, eps=1e-2),
    "SGD": dict(lr=0.1, momentum=0.9),
    "RMSprop": dict(lr=0.01, eps=1e-1),
    "Adagrad": dict(lr=0.05, eps=1e-1),
}
SOURCES = {
    "none": lambda: None,
    "python": lambda: random.Random(1).random,
    "numpy": lambda: np.random.default_rng(1).random,
    "torch": lambda: TorchSource(1),
}
"""The generators of its own that a model may pick a branch by."""


class TorchSource:
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self):
        return torch.rand((), generator=self.generator).item()


class Setup(NamedTuple):
    is_own_loop: bool
    """Whether it uses `distribute`, or else `parallelize`."""
    placements: list[dict]
    """The first is used at the start, and the second after a restart."""
    models: int
    shares_trunk: bool
    shares_optimizer: bool
    optimizer: str
    trunk: str
    knob: Callable
    source: str

    @staticmethod
    def drawn(rng, placements, has_dropout):
        is_own_loop = rng.random() < 0.7
        models = rng.choice([1, 1, 2])
        return Setup(
            is_own_loop=is_own_loop,
            placements=rng.choices(placements, k=2),
            models=models,
            shares_trunk=models > 1 and rng.random() < 0.6,
            shares_optimizer=models > 1 and is_own_loop and rng.random() < 0.5,
            optimizer=rng.choice(list(OPTIMIZERS)),
            trunk=rng.choice(["Identity", "BatchNorm1d", "Dropout" if has_dropout else "Tanh"]),
            knob=rng.choice(KNOBS),
            source=rng.choice(["none"] * 5 + ["python", "numpy"] + ["torch"] * is_own_loop),
        )

    def make_trunk(self):
        last = (
            nn.Dropout(0.2)
            if self.trunk == "Dropout"
            else getattr(nn, self.trunk)(*[6] * (self.trunk != "Tanh"))
        )
        return nn.Sequential(nn.Linear(6, 6, bias=self.trunk != "BatchNorm1d"), last)

    def make_optimizer(self, models):
        parameters = dict.fromkeys(
            parameter for model in models for parameter in model.parameters()
        )
        return getattr(torch.optim, self.optimizer)(list(parameters), **OPTIMIZERS[self.optimizer])


class Net(nn.Module):
    def __init__(self, trunk, read_knob, draw):
        super().__init__()
        self.trunk = trunk
        self.up = nn.Linear(6, 10)
        self.down = nn.Linear(10, 3)
        self.register_buffer("shift", torch.zeros(3))
        self.read_knob = read_knob
        self.draw = draw
        self.reads_values = False

    def forward(self, x, y):
        if self.draw and self.draw() < 0.3:
            x = -x
        if self.reads_values and x.sum().item() > 0:
            x = x / 2
        logits = self.down(self.up(self.trunk(x)).tanh()) * self.read_knob() + self.shift
        return {"loss": functional.cross_entropy(logits, y), "logits": logits}
