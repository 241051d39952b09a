"""Small models for the tests of the runtime."""

import torch
from torch import nn


def llama(tied=False, **config):
    import transformers as hf  # which takes seconds, in each process that a test launches

    from tests.zoo import GQA

    return hf.LlamaForCausalLM(hf.LlamaConfig(**GQA | config, tie_word_embeddings=tied))


class Words(nn.Module):
    """A language model that compiles in a blink, and yet has all that makes state hard.

    Its sizes divide by nothing, its head is tied, its gate is fused, and one of its weights is frozen.
    """

    def __init__(self, dropout=0.0, width=10, tied=True):
        super().__init__()
        self.embed = nn.Embedding(13, width)
        self.blocks = nn.ModuleList(Gated(width, dropout) for _ in range(2))
        self.head = nn.Linear(width, 13, bias=False)
        self.gain = nn.Parameter(torch.rand(width) * 0.2, requires_grad=False)
        self.register_buffer("shift", torch.rand(width))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels=None):
        x = self.embed(ids) + self.shift
        for block in self.blocks:
            x = block(x)
        logits = self.head(x * self.gain)
        return (
            logits
            if labels is None
            else nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        )


class Gated(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down, self.drop = (
            nn.Linear(width, 14),
            nn.Linear(7, width),
            nn.Dropout(dropout),
        )

    def forward(self, x):
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return x + self.drop(self.down(nn.functional.silu(gate) * up))


def words(rows=4, length=6):
    """The first row has most of its labels ignored, so ranks and microbatches hold unequal counts."""
    ids, labels = torch.randint(13, (2, rows, length))
    labels[0, 1:] = -100
    return {"ids": ids, "labels": labels}


class Weighted(nn.Module):
    """The loss is the sum of each weight times the batch's mean, so a batch of ones gives gradients of one."""

    def __init__(self, **weights):
        super().__init__()
        for name, value in weights.items():
            self.register_parameter(
                name, nn.Parameter(torch.as_tensor(value, dtype=torch.float32).clone())
            )

    def forward(self, x):
        return sum((weight * x.mean()).sum() for weight in self.parameters())
