"""Torch's own choice among its attention kernels for CUDA.

The public API says whether one kernel fits some operands, but not in which order torch tries them
on this card.
"""

# pyright: reportAttributeAccessIssue=false, reportPrivateImportUsage=false

import re
from collections.abc import Generator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

Backends = tuple[SDPBackend, ...]
"""The kernels that may run, in the order in which they are tried."""

_NAMES = {
    SDPBackend.CUDNN_ATTENTION: "cudnn",
    SDPBackend.FLASH_ATTENTION: "flash",
    SDPBackend.EFFICIENT_ATTENTION: "efficient",
    SDPBackend.MATH: "math",
}
_BY_NAME = {name: backend for backend, name in _NAMES.items()}


class Switches(NamedTuple):
    """The state of `sdpa_kernel` and of torch's other switches for attention."""

    order: tuple[int, ...]
    allowed: Backends

    @classmethod
    def now(cls) -> "Switches":
        order = tuple(torch._C._get_sdp_priority_order())
        return cls(order, tuple(filter(_allowed_now().get, map(SDPBackend, order))))

    def changed_from(self, before: "Switches") -> str:
        """Returns the attribute `backends` for attention that runs under these switches.

        That is "" if they are as `before`. `named_backends` reads it.
        """
        if self.order != before.order:
            return " > ".join(_NAMES[backend] for backend in self.allowed)
        if self == before:
            return ""
        return " | ".join(name for backend, name in _NAMES.items() if backend in self.allowed)


def allowed_backends(device: torch.device) -> Backends:
    """Returns what torch's switches allow at this moment. They have a say only on CUDA."""
    if device.type != "cuda":
        return ()
    _settle_order(device)
    return Switches.now().allowed


@cache
def named_backends(attribute: str, usual: Backends) -> Backends:
    """Returns what an op's `backends` allows. "a > b" has its own order, and "a | b" keeps that of
    `usual`.
    """
    named = tuple(_BY_NAME[name] for name in re.findall(r"\w+", attribute))
    if ">" in attribute:
        return named
    if not named:
        return usual
    return tuple(backend for backend in dict.fromkeys((*usual, *named)) if backend in named)


def _allowed_now() -> dict[SDPBackend, bool]:
    must_repeat = torch.are_deterministic_algorithms_enabled()
    must_repeat &= not torch.is_deterministic_algorithms_warn_only_enabled()
    return {
        SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled() and not must_repeat,
        SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: cuda.math_sdp_enabled(),
    }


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
        is_grouped = q.shape[1] != k.shape[1]
        choice = torch._fused_sdp_choice(q, k, v, mask, dropout_p, is_causal, enable_gqa=is_grouped)
    return SDPBackend(choice)


@contextmanager
def _allowing(backends: Backends) -> Generator[None]:
    order = torch._C._get_sdp_priority_order()
    try:
        with sdpa_kernel(list(backends), set_priority=True):
            yield
    finally:
        # `sdpa_kernel` moves the kernels that were off to the end.
        torch._C._set_sdp_priority_order(order)


@cache
def _settle_order(device: torch.device) -> None:
    """Has torch choose a kernel once.

    Only then does it look at the card, and move cuDNN to the front.
    """
    x = torch.empty(1, 1, 1, 8, device=device)
    with sdpa_kernel(SDPBackend.MATH):
        torch._fused_sdp_choice(x, x, x)
