"""Fused attention: the kernel for each device, dtype and shape."""

import torch

from shardir.backend.kernels.attention.blockwise import Blockwise
from shardir.backend.kernels.attention.cpu import CpuFlash
from shardir.backend.kernels.attention.cuda import Cudnn, Efficient, Flash
from shardir.backend.kernels.attention.kernel import Kernel, Operands, Settings
from shardir.dialects.dist.types import Tensor
from shardir.dialects.sizes import estimate
from shardir.interop.dtypes import DTYPES

__all__ = ["Kernel", "Settings", "choose", "choose_for"]

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MAX_DROPOUT_BATCH = 65535
"""The memory-efficient kernel cuts a larger batch into several launches, and then refuses dropout."""


def choose(device: torch.device, q: Tensor, k: Tensor, v: Tensor, masked: bool, settings: Settings) -> Kernel:
    """With dropout, a forward and its backward get the same kernel, since each kernel draws in its own way."""
    is_empty = 0 in q.shape + k.shape + v.shape
    is_regular = not is_empty and q.shape[0] == k.shape[0] == v.shape[0]
    reads_dropout_mask = settings.dropout_p and settings.generator is None
    if is_regular and not reads_dropout_mask:
        if device.type == "cpu":
            return _on_cpu(q, k, v, settings)(settings)
        if device.type == "cuda":
            return _on_cuda(device, q, k, v, masked, settings)(settings)
    return Blockwise(settings)


def choose_for(x: Operands, settings: Settings) -> Kernel:
    """As `choose`, while a step runs."""
    q, k, v = (Tensor(tuple(t.shape), _DTYPE_NAMES[t.dtype]) for t in (x.q, x.k, x.v))
    return choose(x.q.device, q, k, v, x.attn_mask is not None, settings)


def _on_cpu(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> type[Kernel]:
    is_plain = not settings.dropout_p and not settings.mask_needs_gradient
    return CpuFlash if is_plain and _values_match(q, k, v) else Blockwise


def _on_cuda(device: torch.device, q: Tensor, k: Tensor, v: Tensor, masked: bool, settings: Settings) -> type[Kernel]:
    capability = _capability(device)
    is_half = q.dtype == "f16" or (q.dtype == "bf16" and capability >= (8, 0))
    if not (is_half or q.dtype == "f32") or (settings.dropout_p and estimate(q.shape[0]) > _MAX_DROPOUT_BATCH):
        return Blockwise
    size, queries, keys = q.shape[-1], q.shape[2], k.shape[2]
    is_aligned_at_top = not settings.is_causal or queries == keys  # flash aligns a causal mask at the bottom right
    if is_half and not masked and _values_match(q, k, v) and size % 8 == 0 and is_aligned_at_top:
        if capability >= (9, 0) and size <= 128 and queries % 64 == keys % 64 == 0 and _has_cudnn():
            return Cudnn
        largest = 256 if capability in ((8, 0), (9, 0)) else 192  # the others have too little shared memory
        if capability >= (8, 0) and size <= largest:
            return Flash
    return Efficient


def _values_match(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return q.shape[-1] == v.shape[-1] and k.shape[1] == v.shape[1]


def _capability(device: torch.device) -> tuple[int, int]:
    """Fake tensors, on a machine without a GPU, are treated as an A100's."""
    return torch.cuda.get_device_capability(device) if torch.cuda.is_available() else (8, 0)


def _has_cudnn() -> bool:
    return torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled()
