"""A mixture of experts in torchtitan's style, which shares no code with transformers'."""

import torch
from torch import nn
from torch.nn.functional import grouped_mm, pad, silu

ALIGNED = 16
"""`grouped_mm` needs rows of a multiple of 16 bytes."""


class Mixture(nn.Module):
    """`forward` is told each token's experts, so that a test decides who gets tokens, whatever the rounding."""

    def __init__(self, width, experts):
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.shared = nn.Linear(width, width)
        self.w1, self.w3 = (nn.Parameter(torch.randn(experts, 8, ALIGNED) / 4) for _ in range(2))
        self.w2 = nn.Parameter(torch.randn(experts, ALIGNED, 8) / 4)

    def forward(self, x, choices):
        """Returns the output, and a balancing loss that is not a sum over the tokens."""
        (experts, *_), (width, top) = self.w1.shape, (x.shape[-1], choices.shape[-1])
        tokens, ids = x.reshape(-1, width), choices.reshape(-1, top)
        logits = self.router(tokens)
        # The balancing loss's gradient nearly cancels here. In bf16 it would be mostly rounding.
        probabilities = logits.float().softmax(-1)
        ends = torch.histc(ids.float(), experts, 0, experts).cumsum(0, dtype=torch.int32)
        order = ids.flatten().argsort(stable=True)
        sources = (order // top).unsqueeze(1).expand(-1, ALIGNED)
        rows = pad(tokens, (0, ALIGNED - width)).gather(0, sources)
        scores = probabilities.to(logits.dtype).gather(1, ids).flatten()[order]
        hidden = silu(grouped_mm(rows, self.w1.mT, offs=ends)) * grouped_mm(
            rows, self.w3.mT, offs=ends
        )
        rows = grouped_mm(hidden * scores.unsqueeze(1), self.w2.mT, offs=ends)
        routed = rows.new_zeros(tokens.shape[0], ALIGNED).scatter_add(0, sources, rows)[:, :width]
        return (routed + self.shared(tokens)).view_as(x), probabilities.mean(0).square().sum()


class Routed(nn.Module):
    def __init__(self, experts=5):
        super().__init__()
        self.layers = nn.ModuleList(Mixture(12, experts) for _ in range(2))

    def forward(self, x, choices):
        balance = 0
        for layer in self.layers:
            change, unevenness = layer(x, choices)
            x, balance = x + change, balance + unevenness
        return x.square().mean() + balance


def routed(choices=range(5), rows=6, length=3):
    """Batches whose tokens each go to two of `choices`."""
    return lambda: (
        torch.randn(rows, length, 12),
        torch.tensor(choices)[torch.randint(len(choices), (rows, length, 2))],
    )
