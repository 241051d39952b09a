"""Random small programs, on random layouts and meshes, give the loss and the gradients of eager PyTorch.

`SHARDIR_SEEDS=2000 pytest tests/rules/test_random_programs.py` tries more of them.
"""

import math
import os
import random
from functools import partial

import pytest
import torch
from torch.nn import functional

from shardir import Mesh
from tests.rules.programs import eager_loss_and_gradients, loss_and_gradients, random_layout

SIZES = (1, 2, 3, 4, 5, 6, 6, 8, 12)


def _leaf(kind, index, leaves):
    return leaves[kind][index]


class Draft:
    """A program under construction. A move takes the current value, and returns a function of it and of the leaves."""

    def __init__(self, rng, axes):
        self.rng, self.axes = rng, axes
        self.parameters, self.inputs, self.moves = [], [], []

    def parameter(self, *shape):
        self.parameters.append(
            (
                torch.randn(shape, dtype=torch.float64),
                random_layout(self.rng, shape, self.axes, 0.3),
            )
        )
        return partial(_leaf, 0, len(self.parameters) - 1)

    def indices(self, high, *shape, low=0):
        self.inputs.append(
            (torch.randint(low, high, shape), random_layout(self.rng, shape, self.axes, 0.4))
        )
        return partial(_leaf, 1, len(self.inputs) - 1)

    def size(self):
        return self.rng.choice(SIZES)

    def dim(self, x):
        return self.rng.randrange(x.dim())

    def __call__(self, *tensors):
        leaves = tensors[: len(self.parameters)], tensors[len(self.parameters) :]
        values = [leaves[0][0]]
        for move in self.moves:
            values.append(move(values[-1], leaves))
        # Each element gets its own weight, so that elements in the wrong place change the loss.
        weighted = (
            x * torch.arange(x.numel(), dtype=x.dtype).view(x.shape).cos()
            for x in values[len(values) // 2 :: 2]
        )
        return sum(x.sum() for x in weighted) + values[-1].tanh().mean()


def unary(d, x):
    function = d.rng.choice(
        [torch.tanh, torch.neg, functional.gelu, lambda x: x + 3, lambda x: 1 - x / 2, torch.relu]
    )
    return lambda x, _: function(x)


def binary(d, x):
    other = d.parameter(*[d.rng.choice([size, size, 1]) for size in x.shape[d.dim(x) :]])
    function = d.rng.choice(
        [torch.add, torch.sub, torch.mul, torch.maximum, lambda x, y: torch.where(y > 0, x, y)]
    )
    return lambda x, leaves: function(x, other(leaves))


def linear(d, x):
    weight, bias = d.parameter(size := d.size(), x.shape[-1]), d.parameter(size)
    return lambda x, leaves: functional.linear(x, weight(leaves), bias(leaves))


def residual(d, x):
    up, down = d.parameter(x.shape[-1], size := d.size()), d.parameter(size, x.shape[-1])
    return lambda x, leaves: x + (x @ up(leaves)).tanh() @ down(leaves)


def gram(d, x):
    return lambda x, _: x @ x.mT / x.shape[-1] if x.dim() > 1 else x * (x @ x).tanh()


def reshape(d, x):
    shape, left = [], x.numel()
    for _ in range(d.rng.randrange(3)):
        shape.append(d.rng.choice([size for size in range(1, left + 1) if left % size == 0]))
        left //= shape[-1]
    return lambda x, _: x.reshape(*shape, left)


def permute(d, x):
    order = d.rng.sample(range(x.dim()), x.dim())
    return lambda x, _: x.permute(order)


def cut(d, x):
    dim = d.dim(x)
    start, step = d.rng.randrange(x.shape[dim]), d.rng.choice([1, 1, 2])
    return lambda x, _: x[(slice(None),) * dim + (slice(start, None, step),)]


def gate(d, x):
    dim = d.dim(x)
    return lambda x, _: math.prod(torch.cat([x, x.sin()], dim).chunk(2, dim))


def join(d, x):
    dim = d.dim(x)
    other = d.parameter(*x.shape[:dim], d.size(), *x.shape[dim + 1 :])
    return lambda x, leaves: torch.cat([other(leaves), x], dim)


def reduce(d, x):
    dim, keep = d.dim(x), x.dim() == 1 or d.rng.random() < 0.5
    function = d.rng.choice([torch.sum, torch.sum, torch.mean, torch.logsumexp, torch.amax])
    return lambda x, _: function(x, dim, keep)


def along(d, x):
    dim = d.dim(x)
    functions = [torch.softmax, torch.log_softmax, torch.cumsum, lambda x, dim: x.flip(dim)]
    functions += [
        lambda x, dim: x.roll(1, dim),
        lambda x, dim: x / (x.var(dim, correction=0, keepdim=True) + 1),
    ]
    function = d.rng.choice(functions)
    return lambda x, _: function(x, dim)


def expand(d, x):
    size = d.size() if x.numel() < 200 and x.dim() < 4 else 1
    return lambda x, _: x.expand(size, *x.shape)


def norm(d, x):
    weight, bias = d.parameter(x.shape[-1]), d.parameter(x.shape[-1])
    if x.dim() == 2 and x.shape[0] > 1 and d.rng.random() < 0.5:
        return lambda x, leaves: functional.batch_norm(
            x, None, None, weight(leaves), bias(leaves), True, eps=0.1
        )
    return lambda x, leaves: functional.layer_norm(
        x, x.shape[-1:], weight(leaves), bias(leaves), eps=0.1
    )


def lookup(d, x):
    dim, kind = d.dim(x), d.rng.randrange(4)
    if kind == 0:
        ids, padding = d.indices(x.shape[0], d.size(), 2), d.rng.choice([None, 0, x.shape[0] - 1])
        return lambda x, leaves: functional.embedding(
            ids(leaves), x.reshape(x.shape[0], -1), padding
        )
    if kind == 1:
        ids = d.indices(x.shape[dim], *x.shape[:dim], d.size(), *x.shape[dim + 1 :])
        return lambda x, leaves: x.gather(dim, ids(leaves))
    ids = d.indices(x.shape[dim], d.size(), low=-x.shape[dim] if kind == 2 else 0)
    return lambda x, leaves: (
        x[(slice(None),) * dim + (ids(leaves),)] if kind == 2 else x.index_select(dim, ids(leaves))
    )


def cross_entropy(d, x):
    targets = d.indices(x.shape[-1], x.numel() // x.shape[-1], low=-1)
    options = {
        "ignore_index": -1,
        "label_smoothing": d.rng.choice([0.0, 0.1]),
        "reduction": d.rng.choice(["none", "sum"]),
    }
    return lambda x, leaves: functional.cross_entropy(
        x.reshape(-1, x.shape[-1]), targets(leaves), **options
    ).view(-1)


def attention(d, x):
    (heads, length, size), causal = (1, 1, *x.shape)[-3:], d.rng.random() < 0.5
    groups = d.rng.choice([count for count in range(1, heads + 1) if heads % count == 0])
    shape = (x.numel() // (heads * length * size), groups, d.size(), size)
    keys, values = d.parameter(*shape), d.parameter(*shape)
    return lambda x, leaves: functional.scaled_dot_product_attention(
        x.reshape(-1, heads, length, size),
        keys(leaves),
        values(leaves),
        is_causal=causal,
        enable_gqa=True,
    )


def convolution(d, x):
    channels, length = (1, *x.shape)[-2:]
    groups = d.rng.choice([count for count in (1, 2, 3) if channels % count == 0])
    weight, bias = d.parameter(2 * groups, channels // groups, 3), d.parameter(2 * groups)
    return lambda x, leaves: functional.conv1d(
        x.reshape(-1, channels, length), weight(leaves), bias(leaves), padding=1, groups=groups
    )


MOVES = [
    unary,
    binary,
    linear,
    linear,
    residual,
    gram,
    reshape,
    reshape,
    permute,
    cut,
    gate,
    join,
    reduce,
    along,
]
MOVES += [expand, norm, lookup, cross_entropy, attention, convolution]


def random_program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sizes = dict(
        zip(
            rng.sample(["a", "b", "dp", "tp"], 3),
            rng.choice([[2], [3], [4], [2, 2], [2, 3], [2, 2, 2]]),
            strict=False,
        )
    )
    draft, ranks = Draft(rng, list(sizes)), math.prod(sizes.values())
    draft.parameter(*(draft.size() for _ in range(rng.randint(2, 3))))
    x = draft.parameters[0][0]
    while len(draft.moves) < 6 and x.numel() < 5000:
        draft.moves.append(rng.choice(MOVES)(draft, x))
        x = draft.moves[-1](
            x, [[tensor for tensor, _ in leaves] for leaves in (draft.parameters, draft.inputs)]
        )
    return draft, Mesh(**sizes, ranks=rng.sample(range(ranks), ranks))


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDIR_SEEDS", 20))))
def test_random_program(seed):
    program, mesh = random_program(seed)
    found = loss_and_gradients(program, mesh, program.parameters, program.inputs)
    torch.testing.assert_close(
        found, eager_loss_and_gradients(program, program.parameters, program.inputs)
    )
