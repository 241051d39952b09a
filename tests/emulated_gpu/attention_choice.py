"""Which attention kernel torch picks on CUDA, by the rules of its sdp_utils.cpp for dense tensors.

Where those differ between torch 2.11 and 2.14, the stricter rule holds. The card is whatever
`torch.cuda.get_device_capability` says, so a test can make it an A100.
"""

from functools import cache
from types import SimpleNamespace

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

HALF = (torch.float16, torch.bfloat16)
H100_ORDER = (
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
)


def fused_sdp_choice(
    q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    _prefer_cudnn()
    call = SimpleNamespace(
        q=q, k=k, v=v, mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal, gqa=enable_gqa
    )
    call.card = torch.cuda.get_device_capability()
    for backend in map(SDPBackend, torch._C._get_sdp_priority_order()):
        if backend in _FITS and _FITS[backend](call):
            return backend.value
    raise RuntimeError("No available kernel. Aborting execution.")


@cache
def _prefer_cudnn():
    """Torch does this once, at its first choice."""
    if torch.cuda.get_device_capability()[0] in (9, 10):
        torch._C._set_sdp_priority_order(
            [backend.value for backend in (*H100_ORDER, SDPBackend.OVERRIDEABLE)]
        )


def _is_dense(call, dtypes, takes_groups):
    tensors = call.q, call.k, call.v
    if not all(
        x.dim() == 4 and x.dtype == call.q.dtype and x.stride(-1) == 1 and x.shape[2]
        for x in tensors
    ):
        return False
    is_grouped = takes_groups and call.gqa and call.q.shape[1] % call.k.shape[1] == 0
    heads_fit = call.k.shape[:2] == call.v.shape[:2] and (
        is_grouped or call.q.shape[1] == call.k.shape[1]
    )
    has_dtype = call.q.dtype in dtypes and (call.q.dtype != torch.bfloat16 or call.card >= (8, 0))
    return heads_fit and has_dtype and len(call.q) == len(call.k)


def _cudnn_fits(call):
    must_repeat = torch.are_deterministic_algorithms_enabled()
    must_repeat &= not torch.is_deterministic_algorithms_warn_only_enabled()
    if (
        not cuda.cudnn_sdp_enabled()
        or must_repeat
        or call.card < (8, 0)
        or not _is_dense(call, HALF, True)
    ):
        return False
    sizes_fit = (
        all(x.shape[3] <= 128 and x.shape[3] % 8 == 0 for x in (call.q, call.v))
        and call.k.shape[2] > 1
    )
    dropout_fits = not call.dropout_p or (
        call.q.shape[2] > 1 and (16 * call.dropout_p).is_integer()
    )
    return sizes_fit and dropout_fits and (call.mask is None or not call.mask.requires_grad)


def _flash_fits(call):
    if (
        not cuda.flash_sdp_enabled()
        or call.mask is not None
        or call.card < (8, 0)
        or not _is_dense(call, HALF, True)
    ):
        return False
    size = call.q.shape[3]
    is_small_card = (8, 6) <= call.card <= (8, 9) or call.card >= (12, 0)
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in (call.q, call.k, call.v))
    if is_small_card and is_trained and size > 192 and (size <= 224 or call.dropout_p):
        return False
    return size == call.v.shape[3] <= 256 and (
        not call.is_causal or call.q.shape[2] == call.k.shape[2]
    )


def _efficient_fits(call):
    if not cuda.mem_efficient_sdp_enabled() or not _is_dense(call, (*HALF, torch.float32), False):
        return False
    return all(x.shape[3] * x.element_size() % 16 == 0 for x in (call.q, call.v))


_FITS = {
    SDPBackend.CUDNN_ATTENTION: _cudnn_fits,
    SDPBackend.FLASH_ATTENTION: _flash_fits,
    SDPBackend.EFFICIENT_ATTENTION: _efficient_fits,
    SDPBackend.MATH: lambda _: cuda.math_sdp_enabled(),
}
