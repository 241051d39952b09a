"""Models in plain torch, and their saved programs. `python -m tests.gpu.cases` exports them again."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import shardir
from shardir.backend.compile import BACKENDS
from tests.parity import adamw, seeded

FOLDER = Path(__file__).parent / "programs"
WIDTH, HEAD, WORDS, LENGTH = 64, 16, 101, 64


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(
            x.dtype
        )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Norm()
        self.q, self.k, self.v, self.o = (
            nn.Linear(WIDTH, n, bias=False) for n in (WIDTH, 2 * HEAD, 2 * HEAD, WIDTH)
        )

    def forward(self, x):
        y = self.norm(x)
        q, k, v = (f(y).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return x + self.o(y.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(WORDS, WIDTH), Attention()
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 96), nn.GELU(), nn.Linear(96, WIDTH)
        )
        self.head = nn.Sequential(nn.RMSNorm(WIDTH, eps=1e-6), nn.Linear(WIDTH, WORDS, bias=False))

    def forward(self, ids, labels):
        x = self.attention(self.embedding(ids))
        return F.cross_entropy(self.head(x + self.mlp(x)).float().flatten(0, 1), labels.flatten())


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        features = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
        self.layers = nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.25), nn.Linear(72, 5))

    def forward(self, images, labels):
        return F.cross_entropy(self.layers(images), labels)


def tokens():
    ids = torch.randint(WORDS, (4, LENGTH))
    return ids, ids.roll(1, 1).masked_fill(ids < 20, -100)


def images():
    return torch.randn(5, 3, 8, 8), torch.randint(5, (5,))


def momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


class Case(NamedTuple):
    model: Callable
    batch: Callable
    optimizer: Callable
    axes: dict
    options: dict


CLIPPED = {"clip_grad_norm": 0.5, "plan": "megatron"}
CASES = {
    "decoder": Case(Decoder, tokens, adamw, {"dp": 1}, CLIPPED),
    "decoder_fp16": Case(Decoder, tokens, adamw, {"dp": 1}, CLIPPED | {"precision": "fp16"}),
    "decoder_dp2_tp2": Case(Decoder, tokens, adamw, {"dp": 2, "tp": 2}, CLIPPED | {"zero": 3}),
    "decoder_bf16_dp2_pp2": Case(
        Decoder,
        tokens,
        momentum,
        {"dp": 2, "pp": 2},
        {"precision": "bf16", "zero": 1, "microbatches": 2},
    ),
    "convnet": Case(ConvNet, images, momentum, {"dp": 1}, {}),
    "convnet_dp3_exact": Case(ConvNet, images, momentum, {"dp": 3}, {"rng": "exact"}),
}


def backends(*names):
    """Parameters of a test. The emulator runs only the eager back end."""
    return [
        pytest.param(name, marks=[] if name == "eager" else [pytest.mark.real_gpu])
        for name in names or BACKENDS
    ]


def saved(name) -> shardir.Program:
    return shardir.Program.parse((FOLDER / f"{name}.mlir").read_text())


def step_of(name, **options):
    model = seeded(CASES[name].model)
    optimizer = CASES[name].optimizer(model)
    return shardir.Step(
        saved(name), state=model.state_dict(), optimizer=optimizer, **options
    ), optimizer


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, (make, batch, optimizer, axes, options) in CASES.items():
        model = seeded(make)
        program = shardir.export(
            model, batch(), shardir.Mesh(**axes), optimizer=optimizer(model), **options
        )
        (FOLDER / f"{name}.mlir").write_text(str(program))
