"""Models that say where their activations lie, or that are split along their images."""

import torch
import torch.nn.functional as F
from torch import nn

import shardir
from shardir import collectives

BY_HEIGHT = {"inputs": {0: "[?, _, cp, _]", 1: "[?, _, cp, _]"}}


def convolutions(before, after, norm):
    layers = [nn.Conv2d(before, after, 3, padding=1), norm(after), nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv2d(after, after, 3, padding=1), nn.SiLU())


class UNet(nn.Module):
    """It goes down by a pooling and a strided convolution, and up by a resampling and a transposed one."""

    def __init__(self, width=4, norm=lambda channels: nn.GroupNorm(2, channels)):
        super().__init__()
        self.first = convolutions(2, width, norm)
        self.second = convolutions(width, 2 * width, norm)
        self.down = nn.Conv2d(2 * width, 2 * width, 3, stride=2, padding=1)
        self.up = nn.ConvTranspose2d(2 * width, 2 * width, 4, stride=2, padding=1)
        self.third = convolutions(4 * width, width, norm)
        self.last = convolutions(2 * width, width, norm)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, image, target):
        first = self.first(image)
        second = self.second(F.max_pool2d(first, 2))
        third = self.third(torch.cat([self.up(self.down(second).tanh()), second], 1))
        enlarged = F.interpolate(third, scale_factor=2, mode="bilinear")
        return F.mse_loss(self.head(self.last(torch.cat([enlarged, first], 1))), target)


def images(rows=2, height=32, width=8):
    return torch.randn(rows, 2, height, width), torch.randn(rows, 1, height, width)


def vocabulary_losses(logits, labels):
    columns = logits.shape[-1]
    logits = logits - collectives.all_reduce(logits.detach().amax(-1, keepdim=True), "tp", "max")
    own = labels - collectives.axis_index("tp") * columns
    picked = logits.gather(-1, own.clamp(0, columns - 1)[..., None])[..., 0]
    picked = collectives.all_reduce(picked * ((own >= 0) & (own < columns)), "tp")
    return collectives.all_reduce(logits.exp().sum(-1), "tp").log() - picked


class Block(nn.Module):
    """Megatron's MLP by hand, with a gain that the region reads without being given it."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8, bias=False)
        self.gain = nn.Parameter(torch.rand(()) + 0.5)
        self.drop = nn.Dropout(dropout)
        layouts = ["[_, _, _]", "[tp, _]", "[tp]", "[_, tp]"]
        self.region = shardir.manual(self.on_shards, inputs=layouts, outputs=["[_, _, _]"])

    def on_shards(self, x, up, bias, down):
        hidden = self.drop(F.gelu(F.linear(x, up, bias)) * self.gain)
        return collectives.all_reduce(F.linear(hidden, down), "tp") * self.gain

    def forward(self, x):
        return x + self.region(x, self.up.weight, self.up.bias, self.down.weight)


class Placed(nn.Module):
    """A language model with manual regions and a constraint."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(12, 8)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.mix = nn.Linear(8, 8)
        self.head = nn.Linear(8, 12, bias=False)

    def forward(self, ids, labels):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        x = shardir.constrain(self.mix(x), "[?, ?, tp]").tanh()
        losses = shardir.manual(vocabulary_losses, ["[_, _, tp]", None], ["[_, _]"])
        return losses(self.head(x), labels).mean()


def tokens(rows=4, length=6):
    return tuple(torch.randint(12, (2, rows, length)))
