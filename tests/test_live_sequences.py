"""Random sequences of operations on a model's tensors, beside the same model in eager PyTorch.

`SHARDIR_SEEDS=300 pytest tests/test_live_sequences.py` runs more of them.
"""

import copy
import os
import random

import pytest
import torch
from torch import nn

import shardir
from shardir import Mesh
from tests.loops import EagerStep, plain
from tests.parity import assert_close, seeded
from tests.twins import mlp, rows

SEEDS = int(os.environ.get("SHARDIR_SEEDS", "2"))
PLACEMENTS = [
    {"mesh": Mesh(dp=2), "zero": 3},
    {"mesh": Mesh(tp=2), "plan": {"0": "colwise", "3": "rowwise"}},
    {"mesh": Mesh(dp=3), "zero": 1},
]


class Tagged(nn.Parameter):
    pass


class Side:
    """One of the two runs. `weight` is the tensor that the next operation is about.

    With `has_steps` it trains through `parallelize`, and else through `distribute`.
    """

    def __init__(self, placement, device, has_steps):
        self.placement, self.device, self.has_steps = placement, device, has_steps
        self.is_sharded = False
        self.model = seeded(mlp).to(device)
        self.model[0].weight = Tagged(self.model[0].weight.data)
        self.callers, self.aliases, self.handles, self.seen = [self.model], [], [], []
        self.new_optimizer(torch.optim.SGD, momentum=0.9)
        self.weight = self.model[0].weight

    def new_optimizer(self, kind, **options):
        self.optimizer = kind(self.model.parameters(), lr=0.05, **options)
        self.step = None

    def distribute(self, model):
        self.is_sharded = bool(self.placement)
        if self.is_sharded and (model is not self.model or not self.has_steps):
            shardir.distribute(model, device=self.device, **self.placement)

    def run_step(self, x):
        """A new optimizer needs a new step, so the model is parallelized again."""
        self.model.zero_grad()
        if self.step is None and self.is_sharded:
            options = {
                "optimizer": self.optimizer,
                "loss": loss_of,
                "device": self.device,
                **self.placement,
            }
            self.step = shardir.parallelize(self.model, x, **options)
        self.seen.append((self.step or EagerStep(self.model, self.optimizer, loss_of))(x))
        self.model.zero_grad()

    def values(self):
        for parameter in self.model.parameters():
            yield parameter
            yield torch.zeros(0) if parameter.grad is None else parameter.grad
            yield torch.tensor(
                [
                    parameter.requires_grad,
                    isinstance(parameter, Tagged),
                    getattr(parameter, "tag", 0),
                ]
            )
        yield from self.aliases
        yield torch.tensor(sorted(map(float, self.seen)))


def loss_of(model, x):
    return model(x).square().mean()


OPERATIONS = []


def operation(function):
    OPERATIONS.append(function)
    return function


def like(tensor, draw):
    return (
        rows(draw.randrange(100), 8)
        .flatten()[: tensor.numel()]
        .view(tensor.shape)
        .to(tensor, copy=True)
        / 4
    )


@operation
def backward(side, draw):
    x = rows(draw.randrange(100)).to(side.weight)
    losses = [
        loss_of(caller, x)
        for caller in draw.sample(side.callers, draw.randint(1, len(side.callers)))
    ]
    (sum(losses) + draw.choice([lambda: 0, lambda: side.weight.square().sum()])()).backward()


@operation
def update(side, draw):
    if not side.has_steps:
        side.optimizer.step()


@operation
def train(side, draw):
    if side.has_steps:
        side.run_step(rows(draw.randrange(100)).to(side.weight))
    else:
        backward(side, draw)
        update(side, draw)


@operation
def zero_grad(side, draw):
    side.model.zero_grad(set_to_none=draw.random() < 0.5)


@operation
def new_optimizer(side, draw):
    side.new_optimizer(draw.choice([torch.optim.AdamW, torch.optim.RMSprop]), eps=0.1)


@operation
def write(side, draw):
    with torch.no_grad():
        draw.choice([side.weight, side.weight.data, side.weight[1:3]]).mul_(0.9)


@operation
def assign_data(side, draw):
    weight = side.weight
    weight.data = draw.choice(
        [lambda: weight.data.mul_(0.9), lambda: weight.data + 0.1, lambda: like(weight, draw)]
    )()


@operation
def assign_data_and_keep_it(side, draw):
    side.aliases.append(like(side.weight, draw).clone())
    side.weight.data = side.aliases[-1]


@operation
def change_gradient(side, draw):
    if side.weight.grad is None or draw.random() < 0.3:
        side.weight.grad = like(side.weight, draw)
    else:
        side.weight.grad.data = side.weight.grad.data.clamp(-0.05, 0.05)


@operation
def take_alias(side, draw):
    ways = [
        lambda x: x.data,
        lambda x: x.detach(),
        lambda x: x.detach().view(-1)[1::2],
        lambda x: x.data[2:],
    ]
    side.aliases.append(draw.choice(ways)(side.weight))


@operation
def write_alias(side, draw):
    if side.aliases:
        draw.choice(side.aliases).add_(0.05)


@operation
def add_hook(side, draw):
    if side.weight.requires_grad and draw.random() < 0.5:
        side.handles.append(side.weight.register_hook(lambda gradient: gradient / 2))
    elif side.weight.requires_grad and not side.has_steps:
        side.handles.append(
            side.weight.register_post_accumulate_grad_hook(
                lambda x: side.seen.append(x.grad.norm())
            )
        )


@operation
def remove_hook(side, draw):
    if side.handles:
        draw.choice(side.handles).remove()


@operation
def set_attribute(side, draw):
    side.weight.tag = draw.randrange(100)


@operation
def freeze_or_thaw(side, draw):
    side.model[0].weight.requires_grad_(not side.model[0].weight.requires_grad)


@operation
def convert(side, draw):
    side.model.to(draw.choice([torch.float32, torch.float64]))
    new_optimizer(side, draw)


@operation
def go_to_the_cpu_and_back(side, draw):
    side.model.cpu()
    write(side, draw)
    side.model.to(side.device)


@operation
def resize(side, draw):
    width = draw.choice([4, 6])
    for parameter in side.model[3].parameters():
        parameter.data, parameter.grad = torch.cat([parameter.data] * 2)[:width].clone(), None
    new_optimizer(side, draw)


@operation
def reload(side, draw):
    side.model.load_state_dict(
        {name: value * 0.9 for name, value in copy.deepcopy(side.model).state_dict().items()}
    )


@operation
def share_with_a_second_model(side, draw):
    if len(side.callers) == 1:
        side.callers.append(nn.Sequential(*side.model, nn.Tanh()))
        side.distribute(side.callers[-1])


@operation
def write_under_a_graph(side, draw):
    """Autograd refuses exactly the writes that share the weight's version counter."""
    if side.weight.requires_grad:
        penalty = side.weight.square().sum()
        draw.choice([side.weight.data, side.weight.detach(), *side.aliases]).mul_(1)
        try:
            penalty.backward()
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            side.seen.append(-1)


def run_sequence(seed, device="cpu"):
    draw = random.Random(seed)
    sides = [
        Side(placement, device, has_steps=seed % 2)
        for placement in (None, PLACEMENTS[seed % len(PLACEMENTS)])
    ]
    before = [each for each in OPERATIONS if each is not share_with_a_second_model]
    sequence = [*draw.choices(before, k=5), lambda side, _: side.distribute(side.model)]
    sequence += [
        each
        for drawn in draw.choices(OPERATIONS, k=15)
        for each in [drawn, train][: draw.choice([1, 1, 2])]
    ]
    for turn, each in enumerate(sequence):
        index, own_seed = draw.randrange(4), draw.random()
        for side in sides:
            side.weight = list(side.model.parameters())[index]
            each(side, random.Random(own_seed))
        if draw.random() < 0.5 or turn == len(sequence) - 1:  # a read settles work that was put off
            expected, actual = ([plain(value) for value in side.values()] for side in sides)
            assert_close(
                actual, expected, f"seed {seed}: {[done.__name__ for done in sequence[: turn + 1]]}"
            )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_sequence(seed):
    run_sequence(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS, SEEDS + 20))
def test_further_sequences(seed):
    run_sequence(seed)
