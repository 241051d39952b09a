"""Computes attention with plain matmuls, for the cases that no fused kernel of the device takes.

It goes through the queries in blocks, so only one block of scores exists at once. The backward
computes the scores again, and draws the same dropout masks by visiting the blocks in the same
order.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardir.backend.kernels.attention.kernel import (
    Kernel,
    Operands,
    additive,
    narrowed,
    repeat_heads,
    sum_repeats,
    with_rank_4,
)

BLOCK_QUERIES = 128
BLOCK_SCORES = 1 << 19
"""A block takes as many samples as keep it under this many scores, and at least one."""


class ScoreBlock(NamedTuple):
    """A part of the score matrix, for all heads. Its methods return views of that part."""

    samples: range
    queries: range
    keys: range

    def of_queries(self, x: Tensor) -> Tensor:
        return narrowed(x, {0: self.samples, 2: self.queries})

    def of_keys(self, x: Tensor) -> Tensor:
        return narrowed(x, {0: self.samples, 2: self.keys})

    def of_scores(self, x: Tensor) -> Tensor:
        return narrowed(x, {0: self.samples, 2: self.queries, 3: self.keys})


class Blockwise(Kernel):
    """The kernel that takes any device, dtype, mask and dropout. It computes in at least fp32."""

    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        wide = _widened(x)
        out = wide.q.new_zeros(*x.q.shape[:3], x.v.shape[-1])
        lse = wide.q.new_zeros(x.q.shape[:3])
        for block, kept in self._blocks(wide):
            scores = self._scores(wide, block)
            weights = _softmax(scores)
            block.of_queries(lse).copy_(_log_sum_exp(scores, weights))
            if kept is not None:
                weights.mul_(kept)
            block.of_queries(out).copy_(weights @ block.of_keys(wide.v))
        return out.div_(1 - self.settings.dropout_p).to(x.q.dtype), lse

    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        wide = _widened(x)
        totals = None
        if self.settings.is_part:
            totals = lse, (grad.to(wide.q.dtype) * out).sum(-1)
        grad = grad.to(wide.q.dtype) / (1 - self.settings.dropout_p)
        dq, dk, dv = (operand.new_zeros(operand.shape) for operand in (wide.q, wide.k, wide.v))
        mask = x.attn_mask if self.settings.mask_needs_gradient else None
        dmask = None if mask is None else with_rank_4(wide.q.new_zeros(mask.shape))
        for block, kept in self._blocks(wide):
            own_grad = block.of_queries(grad)
            dscores, dropped = self._block_backward(wide, block, kept, own_grad, totals)
            block.of_queries(dq).copy_(dscores @ block.of_keys(wide.k))
            block.of_keys(dk).add_(dscores.mT @ block.of_queries(wide.q))
            block.of_keys(dv).add_(dropped.mT @ own_grad)
            if dmask is not None:
                part = block.of_scores(dmask)
                part.add_(dscores.sum_to_size(part.shape))
        dq.mul_(self.settings.scale)
        dk.mul_(self.settings.scale)
        gradients = sum_repeats(dq, x.q), sum_repeats(dk, x.k), sum_repeats(dv, x.v)
        if mask is None or dmask is None:
            return gradients
        return *gradients, dmask.view(mask.shape).to(mask.dtype)

    def _block_backward(
        self,
        x: Operands,
        block: ScoreBlock,
        kept: Tensor | None,
        grad: Tensor,
        totals: tuple[Tensor, Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the gradient of a block's scores, and its weights after dropout.

        The softmax's backward needs two sums over all of a row's keys. Where `x` has only some of
        those, `totals` has both: the log-sum-exp, and the sum of `terms` below.
        """
        scores = self._scores(x, block)
        if totals:
            lse, total = (block.of_queries(each).unsqueeze(-1) for each in totals)
            weights = scores.sub_(lse).exp_()
        else:
            total = None
            weights = _softmax(scores)
        dropped = weights if kept is None else weights * kept
        terms = (grad @ block.of_keys(x.v).mT).mul_(dropped)
        if total is None:
            total = terms.sum(-1, keepdim=True)
        return terms.addcmul_(weights, total, value=-1), dropped

    def _scores(self, x: Operands, block: ScoreBlock) -> Tensor:
        """Returns a block's scaled scores, with its masks added."""
        scores = (block.of_queries(x.q) * self.settings.scale) @ block.of_keys(x.k).mT
        if x.attn_mask is not None:
            scores.add_(block.of_scores(x.attn_mask))
        if self.settings.is_causal and block.queries.start < len(block.keys):
            diagonal = narrowed(scores, {3: block.keys[block.queries.start :]})
            diagonal.add_(scores.new_full(diagonal.shape[-2:], -math.inf).triu_(1))
        return scores

    def _blocks(self, x: Operands) -> Iterator[tuple[ScoreBlock, Tensor | None]]:
        """Yields each block, with the mask of the weights that its dropout keeps."""
        batch, heads, queries, _ = x.q.shape
        keys = x.k.shape[2]
        if not heads * queries * keys:
            return
        generator = self.settings.generator and self.settings.generator()
        samples_at_once = max(BLOCK_SCORES // (heads * min(queries, BLOCK_QUERIES) * keys), 1)
        for samples in _chunks(batch, samples_at_once):
            for rows in _chunks(queries, BLOCK_QUERIES):
                seen = min(keys, rows.stop) if self.settings.is_causal else keys
                block = ScoreBlock(samples, rows, range(seen))
                yield block, self._dropout_mask(x, block, generator)

    def _dropout_mask(
        self, x: Operands, block: ScoreBlock, generator: torch.Generator | None
    ) -> Tensor | None:
        if generator is None:
            return None if x.dropout_mask is None else block.of_scores(with_rank_4(x.dropout_mask))
        shape = len(block.samples), x.q.shape[1], len(block.queries), len(block.keys)
        return x.q.new_empty(shape).bernoulli_(1 - self.settings.dropout_p, generator=generator)


def _widened(x: Operands) -> Operands:
    """Returns the operands in at least fp32, with a key and a value for each sample and head."""
    dtype = torch.promote_types(x.q.dtype, torch.float32)
    (batch, heads, *_) = x.q.shape
    repeated = (repeat_heads(each.to(dtype), heads) for each in (x.q, x.k, x.v))
    q, k, v = (each.expand(batch, -1, -1, -1).contiguous() for each in repeated)
    mask = x.attn_mask
    if mask is not None:  # a mask of the scores' full size is not copied to widen it
        mask = additive(mask, mask.dtype if mask.is_floating_point() else dtype)
    return Operands(q, k, v, mask, x.dropout_mask)


def _softmax(scores: Tensor) -> Tensor:
    """Returns the softmax of each row, and zeros for a row that sees no key."""
    sees_nothing = scores.amax(-1, keepdim=True).isneginf()
    return scores.softmax(-1).masked_fill_(sees_nothing, 0.0)


def _log_sum_exp(scores: Tensor, weights: Tensor) -> Tensor:
    """Returns each row's log-sum-exp from its largest weight, which saves a second `exp`."""
    top = scores.amax(-1)
    return (top - weights.amax(-1).log()).masked_fill_(top.isneginf(), 0.0)


def _chunks(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
