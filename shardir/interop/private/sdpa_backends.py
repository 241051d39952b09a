"""Torch's own choice among its attention kernels for CUDA.

The public API says whether one kernel fits some operands, but not in which order torch tries them on this card.
"""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false

from collections.abc import Generator
from contextlib import contextmanager
from functools import cache

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

Backends = tuple[SDPBackend, ...]
"""The kernels that may run, in the order in which they are tried."""


def allowed_backends(device: torch.device) -> Backends:
    """Returns what `sdpa_kernel` and torch's switches allow at this moment. They have a say only on CUDA."""
    if device.type != "cuda":
        return ()
    _settle_order(device)
    must_repeat = torch.are_deterministic_algorithms_enabled()
    must_repeat &= not torch.is_deterministic_algorithms_warn_only_enabled()
    is_allowed = {
        SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled() and not must_repeat,
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: cuda.math_sdp_enabled(),
    }
    return tuple(filter(is_allowed.get, map(SDPBackend, torch._C._get_sdp_priority_order())))


def first_that_fits(
    backends: Backends,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
) -> SDPBackend:
    """Returns the first of `backends` that takes these operands, or `MATH` if none does."""
    with _allowing((*backends, SDPBackend.MATH)):
        choice = torch._fused_sdp_choice(q, k, v, mask, dropout_p, is_causal, enable_gqa=q.shape[1] != k.shape[1])
    return SDPBackend(choice)


@contextmanager
def _allowing(backends: Backends) -> Generator[None]:
    order = torch._C._get_sdp_priority_order()
    try:
        with sdpa_kernel(list(backends), set_priority=True):
            yield
    finally:
        torch._C._set_sdp_priority_order(order)  # `sdpa_kernel` moves the kernels that were off to the end


@cache
def _settle_order(device: torch.device) -> None:
    """Torch looks at the card, and moves cuDNN to the front, only when it first has to choose."""
    x = torch.empty(1, 1, 1, 8, device=device)
    with sdpa_kernel(SDPBackend.MATH):
        torch._fused_sdp_choice(x, x, x)
