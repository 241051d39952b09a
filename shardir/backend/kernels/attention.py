"""Fused attention: the kernel for each device, dtype and shape, and plain matmuls where none fits.

Every kernel takes `[batch, heads, length, size]` with maybe fewer heads for keys and values, and gives
the output and each row's log-sum-exp. So a forward and its backward need not use the same one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardir.dialects.dist.types import Tensor as Type

aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]


class Kernel(NamedTuple):
    forward: Callable[..., tuple[Tensor, Tensor]]
    """`(causal, scale, q, k, v, mask)`"""
    backward: Callable[..., Gradients]
    """`(causal, scale, grad, q, k, v, out, lse, mask)`"""


def choose(device: torch.device, q: Type, k: Type, v: Type, masked: bool, causal: bool) -> Kernel:
    size, half = q.shape[-1], q.dtype in ("f16", "bf16")
    if not math.prod(q.shape + k.shape + v.shape) or not q.shape[0] == k.shape[0] == v.shape[0]:
        return MATH
    if device.type == "cpu":
        return CPU if size == v.shape[-1] and k.shape[1] == v.shape[1] else MATH
    if device.type != "cuda" or not (half or q.dtype == "f32"):
        return MATH
    major = torch.cuda.get_device_capability(device)[0] if torch.cuda.is_available() else 8
    plain = half and not masked and size == v.shape[-1] and size % 8 == 0 and k.shape[1] == v.shape[1]
    if plain and (not causal or q.shape[2] == k.shape[2]):  # flash would align another causal mask at the bottom
        if major >= 9 and size <= 128 and q.shape[2] % 64 == k.shape[2] % 64 == 0 and _has_cudnn():
            return CUDNN
        if major >= 8 and size <= 256:
            return FLASH
    return EFFICIENT if major >= 8 or q.dtype != "bf16" else MATH


def _has_cudnn() -> bool:
    return torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled()


def _rows(x: Tensor, multiple: int = 1) -> Tensor:
    """The kernels read each row as one aligned run of memory, and not all of them check."""
    *outer, inner = x.stride()
    if inner == 1 and outer[-1] >= x.shape[-1] and (multiple == 1 or _is_aligned(x, multiple)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _is_aligned(x: Tensor, multiple: int) -> bool:
    return not x.storage_offset() % multiple and all(stride and stride % multiple == 0 for stride in x.stride()[:-1])


def _bias(mask: Tensor, like: Tensor) -> Tensor:
    """A boolean or additive mask as an additive one of rank 4."""
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    return mask.to(like.dtype).reshape((1,) * (4 - mask.dim()) + tuple(mask.shape))


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _summed(grad: Tensor, like: Tensor) -> Tensor:
    """The gradient of `_repeated`, and of a broadcast batch."""
    if grad.shape[1] != like.shape[1]:
        grad = grad.unflatten(1, (like.shape[1], grad.shape[1] // like.shape[1])).sum(2)
    return grad.sum_to_size(like.shape).to(like.dtype)


def _math_scores(causal: bool, scale: float, q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ _repeated(k, q.shape[1]).to(wide).mT * scale
    if causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    return scores if mask is None else scores + _bias(mask, scores)


def _math(causal: bool, scale: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    scores = _math_scores(causal, scale, q, k, mask)
    lse = scores.logsumexp(-1)
    out = aten._safe_softmax(scores, -1) @ _repeated(v, q.shape[1]).to(scores.dtype)
    return out.to(q.dtype), lse.masked_fill(lse.isneginf(), 0.0)


def _math_backward(
    causal: bool,
    scale: float,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
) -> Gradients:
    weights = aten._safe_softmax(_math_scores(causal, scale, q, k, mask), -1)
    grad, wide_q, wide_k, wide_v = (_repeated(x, q.shape[1]).to(weights.dtype) for x in (grad, q, k, v))
    pulled = grad @ wide_v.mT
    scores = weights * (pulled - (pulled * weights).sum(-1, keepdim=True)) * scale
    return _summed(scores @ wide_k, q), _summed(scores.mT @ wide_q, k), _summed(weights.mT @ grad, v)


def _cpu(causal: bool, scale: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    bias = None if mask is None else _bias(mask, q)
    kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
    return kernel(_rows(q), _rows(k), _rows(v), 0.0, causal, attn_mask=bias, scale=scale)


def _cpu_backward(
    causal: bool,
    scale: float,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
) -> Gradients:
    bias = None if mask is None else _bias(mask, q)
    kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return kernel(*map(_rows, (grad, q, k, v, out)), lse, 0.0, causal, attn_mask=bias, scale=scale)


def _flash(causal: bool, scale: float, q: Tensor, k: Tensor, v: Tensor, mask: None) -> tuple[Tensor, Tensor]:
    kernel = aten._scaled_dot_product_flash_attention.default
    return kernel(_rows(q, 8), _rows(k, 8), _rows(v, 8), 0.0, causal, scale=scale)[:2]


def _flash_backward(
    causal: bool, scale: float, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: None
) -> Gradients:
    tensors, unused = [_rows(x, 8) for x in (grad, q, k, v, out)], q.new_empty(2, dtype=torch.uint64)
    return aten._scaled_dot_product_flash_attention_backward.default(
        *tensors, lse.contiguous(), None, None, q.shape[2], k.shape[2], 0.0, causal, unused, unused, scale=scale
    )


def _cudnn(causal: bool, scale: float, q: Tensor, k: Tensor, v: Tensor, mask: None) -> tuple[Tensor, Tensor]:
    kernel = aten._scaled_dot_product_cudnn_attention.default
    out, lse = kernel(_rows(q, 8), _rows(k, 8), _rows(v, 8), None, True, 0.0, causal, scale=scale)[:2]
    return out, lse.reshape(q.shape[:3])


def _cudnn_backward(
    causal: bool, scale: float, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: None
) -> Gradients:
    grad, q, k, v, out = (_rows(x, 8) for x in (grad, q, k, v, out))
    if grad.stride() != out.stride():  # torch caches the plan without the gradient's strides
        grad = torch.empty_like(out).copy_(grad)
    lse, unused = lse.contiguous().unsqueeze(-1), q.new_empty((), dtype=torch.int64)
    return aten._scaled_dot_product_cudnn_attention_backward.default(
        grad, q, k, v, out, lse, unused, unused, None, None, None, q.shape[2], k.shape[2], 0.0, causal, scale=scale
    )


def _padded(x: Tensor, multiple: int) -> Tensor:
    return pad(x, (0, -x.shape[-1] % multiple)) if x.shape[-1] % multiple else x


def _by_position(x: Tensor) -> Tensor:
    """Dense, with the heads of one position side by side, as this kernel writes its output and reads it back."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _efficient_operands(q: Tensor, k: Tensor, mask: Tensor | None, *tensors: Tensor) -> list[Tensor | None]:
    """This kernel knows no groups of heads, and needs head sizes and the mask's rows padded."""
    ready = [_rows(_padded(_repeated(x, q.shape[1]), 8), 8) for x in tensors]
    if mask is None:
        return [*ready, None]
    bias = _bias(mask, q)
    bias = _padded(bias.expand(*bias.shape[:2], q.shape[2], k.shape[2]), 16).contiguous().narrow(-1, 0, k.shape[2])
    return [*ready, bias.expand(*q.shape[:3], k.shape[2])]


def _efficient(
    causal: bool, scale: float, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    kernel = aten._scaled_dot_product_efficient_attention.default
    out, lse = kernel(*_efficient_operands(q, k, mask, q, k, v), True, 0.0, causal, scale=scale)[:2]
    return _by_position(out.narrow(-1, 0, v.shape[-1])), lse.narrow(-1, 0, q.shape[2]).contiguous()


def _efficient_backward(
    causal: bool,
    scale: float,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
) -> Gradients:
    out = _by_position(_padded(out, 8))
    operands, unused = _efficient_operands(q, k, mask, grad, q, k, v), q.new_empty((), dtype=torch.int64)
    grads = aten._scaled_dot_product_efficient_attention_backward.default(
        *operands,
        out,
        _padded(lse, 32).contiguous(),
        unused,
        unused,
        0.0,
        [True, True, True, False],
        causal,
        scale=scale,
    )
    dq, dk, dv = (_summed(g.narrow(-1, 0, x.shape[-1]), x) for g, x in zip(grads, (q, k, v), strict=False))
    return dq, dk, dv


MATH = Kernel(_math, _math_backward)
CPU = Kernel(_cpu, _cpu_backward)
FLASH = Kernel(_flash, _flash_backward)
CUDNN = Kernel(_cudnn, _cudnn_backward)
EFFICIENT = Kernel(_efficient, _efficient_backward)
