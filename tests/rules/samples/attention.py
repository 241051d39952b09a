"""Softmax and attention."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.rules.samples.base import aten, bools, call, own, real, samples, unit


@samples("_softmax", "_log_softmax")
def softmax(op):
    yield call(op, real(3, 5, 2), 1, False)
    yield call(op, real(3, 5).bfloat16(), -1, False)


@samples("_safe_softmax")
def safe_softmax():
    yield call(aten._safe_softmax, real(3, 5).index_fill(0, torch.tensor(1), -math.inf), -1)


@samples("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(op):
    yield call(op, real(3, 5), unit(3, 5), -1, torch.float64)


ATTENTIONS = [
    # heads, groups, causal, the mask's shape, whether it needs a gradient, dropout
    (6, 3, True, None, False, 0),
    (2, 2, False, (2, 1, 6, 5), False, 0),
    (3, 1, True, (3, 1, 5), False, 0),
    (2, 1, False, (1, 2, 6, 5), True, 0),
    (2, 2, False, (2, 1, 1, 5), True, 0.25),
    (2, 2, True, None, False, 0.25),
]


def structured_calls():
    """A sliding window, and documents whose keys are padded."""
    ids, present = torch.tensor([[0, 0, 1, 1, 1, 2], [0, 0, 0, 0, 1, 1]]), torch.arange(6) != 3
    by_query, by_key, band = (
        ids.view(2, 1, 6, 1),
        ids.view(2, 1, 1, 6),
        torch.ones(6, 6, dtype=torch.bool).tril(1),
    )
    for seen, masks, args in (
        (band.triu(-2), [], {"tril": 1, "triu": -2}),
        ((by_query == by_key) & present, [present, by_query, by_key], {"compare": ["eq"]}),
    ):
        q, k, v = (real(2, 2, 6, 4).requires_grad_() for _ in range(3))
        scores, grad = (q @ k.mT * 0.3).masked_fill(~seen, -math.inf), real(2, 2, 6, 4)
        out = scores.softmax(-1) @ v
        inputs = [x.detach() for x in (grad, q, k, v, out, scores.logsumexp(-1))]
        yield (
            inputs,
            masks,
            torch.autograd.grad(out, [q, k, v], grad),
            {"is_causal": False, "scale": 0.3, **args},
        )


def attention_calls():
    """Heads in groups, alone and all in one; causal, masked and both; with a learned bias and with dropout."""
    yield from structured_calls()
    for heads, groups, causal, mask, learned, p in ATTENTIONS:
        q, k, v = (
            x.requires_grad_()
            for x in (real(2, heads, 6, 4), real(2, groups, 5, 4), real(2, groups, 5, 4))
        )
        masks = [real(*mask).requires_grad_()] if mask else []
        bias = sum(
            masks, torch.full((6, 5), -math.inf if causal else 0.0, dtype=torch.float64).triu(1)
        )
        scores = q @ k.repeat_interleave(heads // groups, 1).mT * 0.3 + bias
        out, args = scaled_dot_product_attention(q, k, v, bias, scale=0.3, enable_gqa=True), {}
        if p:
            kept, args = (
                bools(*scores.shape),
                {"dropout_p": p} | ({} if mask else {"attn_mask": None}),
            )
            out = (scores.softmax(-1) * kept / (1 - p)) @ v.repeat_interleave(heads // groups, 1)
        grad = real(*out.shape)
        grads = torch.autograd.grad(out, [q, k, v, *masks[:learned]], grad)
        inputs = [x.detach() for x in (grad, q, k, v, out, scores.logsumexp(-1))]
        masks = [x.detach() for x in masks] + ([kept] if p else [])
        yield inputs, masks, grads, {"is_causal": causal, "scale": 0.3, **args}


@samples("attention")
def attention():
    for (_, q, k, v, out, lse), masks, _, args in attention_calls():
        yield own("attention", [q, k, v, *masks], out, lse, **args)


@samples("merge_attention")
def merge_attention():
    scores, values = real(2, 3, 5, 6), real(2, 3, 6, 4)
    halves = zip(scores.chunk(2, -1), values.chunk(2, -2), strict=True)
    parts = [result for s, v in halves for result in (s.softmax(-1) @ v, s.logsumexp(-1))]
    yield own("merge_attention", parts, scores.softmax(-1) @ values, scores.logsumexp(-1))


@samples("attention_backward")
def attention_backward():
    for inputs, masks, grads, args in attention_calls():
        yield own("attention_backward", [*inputs, *masks], *grads, **args)
