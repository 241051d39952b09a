"""Records `scaled_dot_product_attention` as one call, and its gradient as another.

Left alone, torch would pick a backend for the CPU that the trace runs on. With dropout, with a bias
that needs a gradient, or under some `sdpa_kernel` settings, that is a chain of matmuls that keeps
the whole score matrix.
"""

import math
from contextlib import AbstractContextManager
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardir.frontend.tracing.recorder import Traced
from shardir.frontend.tracing.tape import aten
from shardir.interop.private.attention import (
    is_transforming,
    overriding_sdpa,
    picks_math,
    stock_sdpa,
    takes_causal_with_mask,
)
from shardir.interop.private.sdpa_backends import Switches

_OPERANDS = "Tensor query, Tensor key, Tensor value"
_OPTIONS = (
    "Tensor? attn_mask, Tensor? dropout_mask, float dropout_p, bool is_causal, float scale, "
    "str backends"
)
_LIBRARY = torch.library.Library("shardir", "FRAGMENT")
_LIBRARY.define(f"attention({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor)")
_LIBRARY.define(
    f"attention_backward(Tensor grad, {_OPERANDS}, Tensor out, Tensor lse, {_OPTIONS}, "
    "bool[4] output_mask) -> (Tensor, Tensor, Tensor, Tensor)"
)
FORWARD: Any = torch.ops.shardir.attention.default
BACKWARD: Any = torch.ops.shardir.attention_backward.default


def fused_attention() -> AbstractContextManager[None]:
    """Returns a context in which attention is recorded as `FORWARD` and `BACKWARD`."""
    return overriding_sdpa(partial(_attend, Switches.now()))


def _attend(
    at_start: Switches,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Takes the place of `scaled_dot_product_attention`.

    `at_start` has the backends that were enabled as the trace began.
    """
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    if not any(isinstance(x, Traced) for x in arguments):  # another thread's call
        return stock_sdpa(*arguments, scale=scale, enable_gqa=enable_gqa)
    scores = _scores_shape(query, key, value, enable_gqa)
    can_fuse = scores is not None and _mask_fits(attn_mask, query, scores, is_causal)
    if not can_fuse or not 0 <= dropout_p < 1:
        with sdpa_kernel(SDPBackend.MATH):  # which also raises torch's own errors for bad arguments
            return stock_sdpa(*arguments, scale=scale, enable_gqa=enable_gqa)
    assert scores is not None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    q, k, v = (_as_4d(x, scores) for x in (query.expand(*scores[:-1], -1), key, value))
    bias = None if attn_mask is None else _additive(attn_mask, query.dtype, scores)
    # The model may have chosen backends with an `sdpa_kernel` of its own.
    backends = Switches.now().changed_from(at_start) if query.is_cuda else ""
    dropout_mask = _dropout_mask(q, k, dropout_p)
    out = _Attention.apply(q, k, v, bias, dropout_mask, dropout_p, is_causal, scale, backends)
    # The strides must be eager PyTorch's. They decide which views are legal, and order the numbers
    # of a later dropout.
    if picks_math(*arguments, scale=scale, enable_gqa=enable_gqa):
        out = out.contiguous()
    return out if len(scores) == 4 else out.reshape(*scores[:-1], -1)


def _scores_shape(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[int, ...] | None:
    """Returns the shape of `query @ key.mT`, or None if the fused op cannot take these operands."""
    tensors = query, key, value
    is_plain = all(x.is_floating_point() and x.dtype == query.dtype and x.numel() for x in tensors)
    fewest_dims = 3 if enable_gqa else 2
    if not is_plain or is_transforming() or min(x.ndim for x in tensors) < fewest_dims:
        return None
    if key.shape[:-1] != value.shape[:-1] or key.shape[-1] != query.shape[-1]:
        return None
    if enable_gqa and query.shape[-3] % key.shape[-3]:
        return None
    key_batch = (*key.shape[:-3], 1) if enable_gqa else key.shape[:-2]
    batch = _broadcast(query.shape[:-2], key_batch)
    return None if batch is None else (*batch, query.shape[-2], key.shape[-2])


def _mask_fits(
    mask: Tensor | None, query: Tensor, scores: tuple[int, ...], is_causal: bool
) -> bool:
    """Returns whether the fused op can take this mask."""
    if mask is None:
        return True
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return False
    if is_causal and (mask.requires_grad or not takes_causal_with_mask()):
        return False
    return _broadcast(mask.shape, scores) == scores


def _broadcast(one: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return tuple(torch.broadcast_shapes(one, other))
    except RuntimeError:
        return None


def _as_4d(x: Tensor, scores: tuple[int, ...]) -> Tensor:
    """Returns `x` with its last three dims, the first of which is the heads, after one
    batch dim.
    """
    if x.ndim == len(scores) == 4 and x.shape[0] == scores[0]:
        return x
    inner = (1, 1, 1, *x.shape)[-3:]
    return x.expand(*scores[:-3], *inner).reshape(-1, *inner)


def _additive(mask: Tensor, dtype: torch.dtype, scores: tuple[int, ...]) -> Tensor:
    """Returns a mask as a bias to add to the scores, with at most four dims."""
    if mask.dtype == torch.bool:
        seen = torch.scalar_tensor(0.0, dtype=dtype)
        hidden = torch.scalar_tensor(-math.inf, dtype=dtype)
        mask = torch.where(mask, seen, hidden)
    return mask if len(scores) <= 4 or mask.ndim <= 3 else _as_4d(mask, scores)


def _dropout_mask(q: Tensor, k: Tensor, dropout_p: float) -> Tensor | None:
    """Draws the mask that eager attention on the CPU would.

    Unless random numbers must be exact, the importer removes it, and the kernel draws its own.
    """
    if not dropout_p:
        return None
    return q.new_empty((*q.shape[:3], k.shape[2]), dtype=torch.bool).bernoulli_(1 - dropout_p)


class _Attention(torch.autograd.Function):
    """Connects `FORWARD` to `BACKWARD` for autograd. It takes the arguments of `FORWARD`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        q, k, v, bias, dropout_mask, *ctx.options = arguments
        out, lse = FORWARD(*arguments)
        ctx.save_for_backward(q, k, v, out, lse, bias, dropout_mask)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, bias, dropout_mask = ctx.saved_tensors
        needed = ctx.needs_input_grad[:4]
        if torch.is_grad_enabled():  # `create_graph=True`: the gradient is differentiated in turn
            inputs = [
                x.view_as(x) if is_needed else x
                for x, is_needed in zip((q, k, v, bias), needed, strict=True)
            ]
            arguments: list[Any] = [*inputs, dropout_mask, *ctx.options]
            out, _ = _formula(*arguments)
            wanted = list(compress(inputs, needed))
            found = iter(torch.autograd.grad(out, wanted, grads, create_graph=True))
            gradients = [next(found) if is_needed else None for is_needed in needed]
        else:
            output_mask = [True, True, True, needed[3]]  # only the bias's gradient is optional
            saved = (q, k, v, out, lse, bias, dropout_mask)
            results = BACKWARD(*grads, *saved, *ctx.options, output_mask)
            pairs = zip(results, needed, strict=True)
            gradients = [result if is_needed else None for result, is_needed in pairs]
        of_options = [None] * len(ctx.options)
        return *gradients, None, *of_options  # the dropout mask has no gradient either


@torch.library.impl(_LIBRARY, "attention", "CPU")
def _formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    backends: str,
) -> tuple[Tensor, Tensor]:
    """Computes attention in plain ops, for second derivatives and for values that Python reads."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.to(dtype).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.to(dtype) @ k.mT * scale
    if bias is not None:
        scores = scores + bias
    if is_causal:
        is_future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(is_future, -math.inf)
    weights = aten._safe_softmax(scores, -1)
    if dropout_mask is not None:
        weights = weights * dropout_mask / (1 - dropout_p)
    return (weights @ v).to(q.dtype), scores.logsumexp(-1)


@torch.library.register_fake(FORWARD, lib=_LIBRARY)
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    is_like_query = q.shape[-1] == v.shape[-1]
    out = torch.empty_like(q) if is_like_query else q.new_empty(*q.shape[:3], v.shape[-1])
    return out, q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


@torch.library.register_fake(BACKWARD, lib=_LIBRARY)
def _backward_shapes(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    *options: Any,
) -> tuple[Tensor | None, ...]:
    output_mask = options[-1]
    bias_grad = bias.new_empty(bias.shape) if bias is not None and output_mask[3] else None
    return *map(torch.empty_like, (q, k, v)), bias_grad
