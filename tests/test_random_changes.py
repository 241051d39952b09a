"""Random changes between steps, beside eager PyTorch."""

import copy
import random
import warnings

import pytest
import torch
from torch import nn

from shardir import Mesh, ShardirWarning
from tests.loops import PLAN, Net, batch, compare

QUICK_RUNS, LONG_RUNS, STEPS = 4, 200, 6

PLACEMENTS = [
    dict(mesh=Mesh(dp=1)),
    *(dict(mesh=Mesh(dp=2), zero=zero) for zero in range(4)),
    dict(mesh=Mesh(tp=2), plan=PLAN),
    dict(mesh=Mesh(dp=2, tp=2), plan=PLAN, zero=3),
    dict(mesh=Mesh(pp=2), microbatches=2),
]
OPTIMIZERS = [
    lambda parameters: torch.optim.AdamW(parameters, lr=0.02, eps=1e-3),
    lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
    lambda parameters: torch.optim.RMSprop(parameters, eps=1e-2),
]


def make_model():
    model = Net()
    model.norm = nn.Sequential(model.norm, nn.Dropout(0.2))
    return model


def changes(run, rng, outside):
    """Each is a function that changes one thing."""
    model, optimizer, group = run.model, run.optimizer, run.optimizer.param_groups[0]
    layer, value = rng.choice([model.up, model.norm[0]]), rng.choice([0.5, 1.0, 1.5])
    weight = rng.choice(list(model.parameters()))

    def hook(register):
        if handle := outside.pop("hook", None):
            handle.remove()
        elif weight.requires_grad:
            outside["hook"] = register()

    def remember():
        outside["saved"] = (
            len(optimizer.param_groups),
            copy.deepcopy((model.state_dict(), optimizer.state_dict())),
        )

    def go_back():
        groups, states = copy.deepcopy(outside.get("saved", (0, None)))
        if groups == len(optimizer.param_groups):
            model.load_state_dict(states[0])
            optimizer.load_state_dict(states[1])

    return [
        lambda: setattr(model, "temperature", value),
        lambda: setattr(model.norm[1], "p", value / 4),
        lambda: model.train(not model.training),
        lambda: layer.requires_grad_(not layer.weight.requires_grad),
        lambda: hook(
            lambda: layer.register_forward_hook(lambda module, args, output: output * value)
        ),
        lambda: hook(lambda: weight.register_hook(lambda gradient: gradient * value)),
        lambda: weight.data.mul_(value),
        lambda: weight.data[0].fill_(value),
        lambda: setattr(weight, "data", weight.data + value / 10),
        lambda: model.gain.fill_(value),
        lambda: model.shift.add_(torch.tensor([value, 0, 0])),
        lambda: setattr(model, "gain", torch.tensor(value)),
        lambda: outside["weight"].fill_(value),
        lambda: outside.update(power=rng.choice([1, 2])),
        lambda: group.update(lr=group["lr"] * value, weight_decay=value / 10),
        lambda: group.update(maximize=not group["maximize"]),
        lambda: (
            len(optimizer.param_groups) == 1
            and optimizer.add_param_group({"params": model.up.parameters()})
        ),
        lambda: optimizer.state.pop(weight, None),
        lambda: [
            state.mul_(value) for state in optimizer.state.get(weight, {}).values() if state.ndim
        ],
        remember,
        go_back,
    ]


def check(seed):
    def loop(run):
        rng, outside = random.Random(seed), {"weight": torch.tensor(1.0), "power": 1}
        weight, optimizer = outside["weight"], rng.choice(OPTIMIZERS)
        parameters = [*run.model.norm.parameters(), *run.model.down.parameters()]
        run.start(
            optimizer(parameters), lambda model, batch: model(*batch) ** outside["power"] * weight
        )
        warnings.filterwarnings("ignore", "the step has compiled", ShardirWarning)
        for _ in range(STEPS):
            for _ in range(rng.randrange(4)):
                rng.choice(changes(run, rng, outside))()
            rows = rng.choice([8, 8, 8, 6])
            run.train(make_batch=lambda turn, rows=rows: batch(turn, rows))

    compare(loop, make_model, **random.Random(seed).choice(PLACEMENTS))


@pytest.mark.parametrize("seed", range(QUICK_RUNS))
def test_a_few_runs(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(QUICK_RUNS, QUICK_RUNS + LONG_RUNS))
def test_many_runs(seed):
    check(seed)
