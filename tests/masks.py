"""A layer of attention under each kind of mask. It needs only torch."""

import math
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from shardir.backend.kernels.attention import tiled
from shardir.interop.private.attention import takes_causal_with_mask

LONGEST, HEAD_SIZE = 64, 8


def additive(seen, hidden):
    return torch.zeros(seen.shape).masked_fill(~seen, hidden)


def ones(m):
    return torch.ones(m.length, m.length, dtype=torch.bool)


def summed(m):
    """As `nn.MultiheadAttention` joins a causal mask and padding, with heads and rows in one dim."""
    future = torch.full((m.length, m.length), -math.inf).triu(1)
    padding = (
        additive(m.present, -math.inf)[:, None, None].expand(-1, m.heads, -1, -1).flatten(0, 1)
    )
    return (future + padding).unflatten(0, (-1, m.heads))


def causal_with_bias(m):
    bias = (m.k - m.q)[None, None] / 4
    if takes_causal_with_mask():
        return {"attn_mask": bias, "is_causal": True}
    return {"attn_mask": bias.masked_fill(m.k > m.q, -math.inf)}


# Each gives the keywords of attention. `q` and `k` are positions, and `present` and `ids` are by row and position.
STRUCTURED = {
    "none": lambda m: {},
    "causal": lambda m: {"is_causal": True},
    "window": lambda m: {"attn_mask": (m.k <= m.q) & (m.q - m.k < 4)},
    "window on both sides": lambda m: {"attn_mask": (m.q - m.k).abs() <= 2},
    "future only": lambda m: {"attn_mask": ~ones(m).tril(1)},
    "window by finfo.min": lambda m: {
        "attn_mask": additive(ones(m).tril().triu(-5), torch.finfo().min)
    },
    "padding": lambda m: {"attn_mask": m.present[:, None, None].expand(-1, 1, m.length, -1)},
    "padding of both": lambda m: {
        "attn_mask": (m.present[:, None] & m.present[:, :, None])[:, None]
    },
    "causal and padding": lambda m: {
        "attn_mask": additive((m.k <= m.q) & m.present[:, None, None], -math.inf)
    },
    "documents": lambda m: {
        "attn_mask": ((m.ids[:, None] == m.ids[:, :, None]) & ones(m).tril())[:, None]
    },
    "chunks": lambda m: {"attn_mask": ~((m.k // 4 > m.q // 4) | ~m.present[:, None, None])},
    "sum of two": lambda m: {"attn_mask": summed(m)},
    "bias by key": lambda m: {"attn_mask": m.bias[:, :1, : m.length]},
}
MASKS = STRUCTURED | {
    "prefix": lambda m: {"attn_mask": (m.k <= m.q) | (m.k < 3)},
    "causal and any other": lambda m: {"attn_mask": (m.k <= m.q) & ((m.k + m.q) % 3 != 1)},
    "learned bias": lambda m: {"attn_mask": m.bias[:, : m.length, : m.length]},
    "causal and a bias": causal_with_bias,
    "padding by finfo.min": lambda m: {
        "attn_mask": additive((m.k <= m.q) & m.present[:, None, None], -3e38)
    },
    "window and dropout": lambda m: {"attn_mask": ones(m).tril().triu(-5), "dropout_p": 0.3},
    "causal and dropout": lambda m: {"is_causal": True, "dropout_p": 0.3},
}


class Masked(nn.Module):
    def __init__(self, mask, heads=4, groups=2):
        super().__init__()
        self.mask = MASKS[mask]
        self.q, self.k, self.v = (
            nn.Linear(6, n * HEAD_SIZE, bias=False) for n in (heads, groups, groups)
        )
        self.out = nn.Linear(heads * HEAD_SIZE, 1)
        if "bias" in mask:
            self.bias = nn.Parameter(torch.randn(heads, LONGEST, LONGEST))

    def attend(self, x, present, ids):
        q, k, v = (
            f(x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        at = torch.arange(x.shape[1], device=x.device)
        bias = getattr(self, "bias", None)
        given = SimpleNamespace(
            length=x.shape[1], q=at[:, None], k=at[None], present=present, ids=ids, bias=bias
        )
        given.heads = q.shape[1]
        return sdpa(3 * q, k, v, enable_gqa=True, **self.mask(given)).transpose(1, 2).flatten(2)

    def forward(self, x, present, ids):
        return (self.out(self.attend(x, present, ids)) - x[..., :1]).square().mean()


def masked_batch(rows, length):
    """The first row is padded on the left, so its first queries see no key, and the last row on the right."""
    present = torch.ones(rows, length, dtype=torch.bool)
    present[0, : length // 2], present[-1, -2:] = False, False
    return torch.randn(rows, length, 6), present, (torch.rand(rows, length) < 0.15).cumsum(1)


small_tiles = partial(mock.patch.dict, tiled.TILE_SIZES, cpu=3, cuda=16)
"""So that a short sequence has many tiles."""
