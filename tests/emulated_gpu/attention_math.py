"""The arithmetic that all of CUDA's attention kernels share, in fp32 on the CPU."""

import math
import zlib

import torch


def band_bias(queries, keys, lowest, highest):
    """Returns minus infinity outside the diagonals from `lowest` to `highest`, and zero inside. None is no bound."""
    seen = torch.ones(queries, keys, dtype=torch.bool, device="cpu")
    seen = seen if lowest is None else seen.triu(lowest)
    seen = seen if highest is None else seen.tril(highest)
    return seen.float().log()


class Scores:
    """One launch's scores. `stream` is any text that sets the dropout mask, so that each kernel can draw its own."""

    def __init__(self, q, k, v, bias, scale, dropout_p, stream):
        self.repeats = q.shape[1] // k.shape[1]
        self.scale = q.shape[-1] ** -0.5 if scale is None else scale
        self.q = q.float()
        self.k, self.v = (x.float().repeat_interleave(self.repeats, 1) for x in (k, v))
        self.scores = self.q @ self.k.mT * self.scale + bias
        self.kept = 1
        if dropout_p:
            generator = torch.Generator("cpu").manual_seed(zlib.crc32(stream.encode()))
            self.kept = (
                torch.rand(self.scores.shape, generator=generator, device="cpu") >= dropout_p
            ) / (1 - dropout_p)

    def forward(self, without_keys):
        """Returns the output and the log-sum-exp, which is `without_keys` for a query that sees none."""
        lse = self.scores.logsumexp(-1)
        is_blind = lse.isneginf()
        weights = self.scores.softmax(-1).masked_fill(
            is_blind[..., None], math.nan if math.isnan(without_keys) else 0
        )
        return (weights * self.kept) @ self.v, lse.masked_fill(is_blind, without_keys)

    def backward(self, grad, out, lse):
        """Returns the gradients of the query, the key, the value and the scores."""
        grad = grad.float()
        weights = (self.scores - lse[..., None]).exp()
        of_scores = weights * (grad @ self.v.mT * self.kept - (grad * out).sum(-1, keepdim=True))
        of_k = self._by_group(of_scores.mT @ self.q * self.scale)
        of_v = self._by_group((weights * self.kept).mT @ grad)
        return of_scores @ self.k * self.scale, of_k, of_v, of_scores

    def _by_group(self, x):
        return x.unflatten(1, (x.shape[1] // self.repeats, self.repeats)).sum(2)
