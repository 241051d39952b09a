"""Attention and its gradients as plain matmuls over all the scores, which any compiler can read."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shardir.backend.kernels.attention.kernel import (
    Operands,
    additive,
    as_last,
    repeat_heads,
    sum_repeats,
)
from shardir.dialects.aten.attention_masks import Band


@dataclass(frozen=True)
class PlainAttention:
    """One attention op, computed in at least fp32. `KernelSettings` explains the fields."""

    band: Band
    scale: float
    dropout_p: float
    is_part: bool
    mask_needs_gradient: bool

    def forward(self, x: Operands) -> list[Tensor]:
        q, k, v = _widened(x)
        scores = self._scores(x, q, k)
        out = self._dropped(x, _softmax(scores)) @ v
        lse = scores.logsumexp(-1)
        return [out.to(x.q.dtype), lse if self.is_part else as_last(lse)]

    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        q, k, v = _widened(x)
        grad = grad.to(q.dtype)
        scores = self._scores(x, q, k)
        weights = (scores - lse.unsqueeze(-1)).exp() if self.is_part else _softmax(scores)
        by_weight = self._dropped(x, grad @ v.mT)
        total = grad * out if self.is_part else weights * by_weight
        by_score = weights * (by_weight - total.sum(-1, keepdim=True))
        gradients = [
            sum_repeats(by_score @ k * self.scale, x.q),
            sum_repeats(by_score.mT @ q * self.scale, x.k),
            sum_repeats(self._dropped(x, weights).mT @ grad, x.v),
        ]
        if self.mask_needs_gradient and x.attn_mask is not None:
            gradients.append(by_score.sum_to_size(x.attn_mask.shape).to(x.attn_mask.dtype))
        return gradients

    def _scores(self, x: Operands, q: Tensor, k: Tensor) -> Tensor:
        scores = q @ k.mT * self.scale
        if x.attn_mask is not None:
            scores = scores + additive(x.attn_mask, scores.dtype)
        seen = [getattr(torch, each.relation)(each.by_query, each.by_key) for each in x.comparisons]
        queries, keys = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        diagonals = keys - queries.unsqueeze(-1)
        if self.band.lowest is not None:
            seen.append(diagonals >= self.band.lowest)
        if self.band.highest is not None:
            seen.append(diagonals <= self.band.highest)
        for mask in seen:
            scores = torch.where(mask, scores, -math.inf)
        return scores

    def _dropped(self, x: Operands, weights: Tensor) -> Tensor:
        if x.dropout_mask is None:
            return weights
        return weights * x.dropout_mask / (1 - self.dropout_p)


def _widened(x: Operands) -> list[Tensor]:
    dtype = torch.promote_types(x.q.dtype, torch.float32)
    return [repeat_heads(operand.to(dtype), x.q.shape[1]) for operand in (x.q, x.k, x.v)]


def _softmax(scores: Tensor) -> Tensor:
    """Returns the weights of the keys, which are 0 for a query that sees none."""
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(is_blind, 0)
