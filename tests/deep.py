"""Deep models, whose layers repeat in all the ways that we know of. Each comes with a batch."""

from functools import partial
from unittest.mock import patch

import torch
from torch import nn

WIDTH = 6


class Layer(nn.Module):
    def __init__(self, hidden=8, dropout=0.0, norm=nn.LayerNorm):
        super().__init__()
        self.norm, self.drop = norm(WIDTH), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.drop(self.down(self.up(self.norm(x)).tanh()))


class Remembering(Layer):
    """Its backward pass needs the old value of a buffer that its forward pass replaces."""

    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.rand(WIDTH))

    def forward(self, x):
        y = super().forward(x) * self.gain
        self.gain = 0.5 + 0.5 * y.detach().mean(0).sigmoid()
        return y


def in_turn(layers, x):
    for layer in layers:
        x = layer(x)
    return x


def with_the_parents_activation(layers, x):
    for layer in layers:
        x = nn.functional.dropout(layer(x).sin(), 0.1, layers.training)
    return x


def with_every_output(layers, x):
    outputs = [x := layer(x) for layer in layers]
    return torch.stack(outputs).mean(0)


def with_an_input_each(layers, x):
    inputs = [x * index for index in range(len(layers))]
    for layer, own in zip(layers, inputs, strict=True):
        x = layer(x) + own
    return x


def with_two_streams(layers, x):
    total = x.cos()
    for layer in layers:
        x = layer(x)
        total = total * 0.5 + x
    return total


def reaching_back(layers, x):
    earlier = [x, x]
    for layer in layers:
        earlier.append(layer(earlier[-1]) * 0.5 + earlier[-2] * 0.5)
    return earlier[-1]


def twice(layers, x):
    return in_turn(layers, x) * in_turn(layers, x.flip(1)).sigmoid()


def side_by_side(layers, x):
    return torch.stack([layer(x) for layer in layers]).mean(0)


def with_a_penalty(layers, x):
    return in_turn(layers, x) + sum(layer.up.weight.square().mean() for layer in layers)


class Stack(nn.Module):
    def __init__(self, layer=lambda index: Layer(), run=in_turn, depth=7, frozen=(), tied=False):
        super().__init__()
        self.embed, self.run = nn.Linear(3, WIDTH), run
        self.layers = nn.ModuleList(map(layer, range(depth)))
        for index in frozen:
            self.layers[index].requires_grad_(False)
        for each in self.layers if tied else ():
            each.up.weight = self.layers[0].up.weight

    def forward(self, x):
        return self.run(self.layers, self.embed(x)).square().mean() / len(self.layers)


class Hourglass(nn.Module):
    """Two stacks, of which the second reads the first one's outputs in reverse."""

    def __init__(self, depth=7):
        super().__init__()
        self.embed = nn.Linear(3, WIDTH)
        self.down, self.up = (nn.ModuleList(Layer() for _ in range(depth)) for _ in range(2))

    def forward(self, x):
        x = self.embed(x)
        skips = [x := layer(x) for layer in self.down]
        for layer in self.up:
            x = layer(x) * 0.5 + skips.pop() * 0.5
        return x.square().mean() / len(self.up)


class PostNorm(Layer):
    """Wide enough for tiles, and its backward pass begins with the norm's."""

    def __init__(self):
        super().__init__(hidden=4 * WIDTH)

    def forward(self, x):
        return self.norm(x + self.down(self.up(x).tanh()))


class Supervised(Layer):
    """Has a wide head, whose loss it keeps."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, 16 * WIDTH)

    def forward(self, x):
        x = super().forward(x)
        return x, self.head(x).logsumexp(-1).mean()


def with_a_loss_each(layers, x):
    losses = []
    for layer in layers:
        x, loss = layer(x)
        losses.append(loss)
    return torch.stack(losses)


def chain(index):
    return nn.Tanh() if index % 2 else nn.Linear(WIDTH, WIDTH)


STACKS = {
    "plain": (Stack, 1),
    "dropout": (partial(Stack, lambda index: Layer(dropout=0.2)), 1),
    "alternating": (partial(Stack, lambda index: Layer(8 + index % 2), depth=11), 1),
    "two kinds": (partial(Stack, lambda index: Layer(8 + index // 6), depth=12), 2),
    "half frozen": (partial(Stack, depth=12, frozen=range(6)), 2),
    "one frozen": (partial(Stack, depth=8, frozen=[1]), 1),
    "chain": (partial(Stack, chain, depth=20), 1),
    "batch norm": (partial(Stack, lambda index: Layer(norm=nn.BatchNorm1d)), 1),
    "buffers": (partial(Stack, lambda index: Remembering()), 1),
    "tied": (partial(Stack, tied=True, depth=8), None),
    "parent": (partial(Stack, run=with_the_parents_activation, depth=8), 1),
    "outputs": (partial(Stack, run=with_every_output, depth=8), 1),
    "inputs": (partial(Stack, run=with_an_input_each, depth=8), 1),
    "streams": (partial(Stack, run=with_two_streams, depth=8), 1),
    "reaching back": (partial(Stack, run=reaching_back, depth=8), None),
    "twice": (partial(Stack, lambda index: Layer(dropout=0.2), twice, depth=8), 1),
    "side by side": (partial(Stack, run=side_by_side, depth=8), 1),
    "penalty": (partial(Stack, run=with_a_penalty), 1),
    "post-norm": (partial(Stack, lambda index: PostNorm()), 1),
    "supervised": (partial(Stack, lambda index: Supervised(), with_a_loss_each, depth=8), 1),
    "all different": (partial(Stack, lambda index: Layer(dropout=index / 20)), 0),
    "hourglass": (partial(Hourglass, 8), 2),
}
"""Each model, with the number of stacks that it folds into, or None if that is not promised."""


def points(rows=5):
    return torch.randn(rows, 3)


def deep_zoo(name, layers=7):
    """Returns a model of the zoo with more layers, and its batch."""
    import transformers as hf

    from tests import zoo

    def make():
        depth = {"num_hidden_layers": layers}
        if name == "gpt2":
            config = hf.GPT2Config(n_embd=64, n_layer=layers, n_head=4, vocab_size=zoo.VOCAB)
            return hf.GPT2LMHeadModel(config)
        if name == "t5":
            sizes = dict(d_model=32, d_kv=8, d_ff=48, num_heads=4, vocab_size=zoo.VOCAB)
            config = hf.T5Config(**sizes, num_layers=layers, decoder_start_token_id=0)
            return hf.T5ForConditionalGeneration(config)
        if name == "resnet":
            sizes = dict(embedding_size=8, hidden_sizes=[16, 32], num_labels=10)
            return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, depths=[1, layers]))
        names = "SIZE", "TEXT", "GQA", "MOE", "DEEPSEEK"
        with patch.multiple(zoo, **{each: getattr(zoo, each) | depth for each in names}):
            return zoo.ZOO[name][0]()

    return make, zoo.ZOO[name][1]
