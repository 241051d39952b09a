"""Composite ops whose C++ fixes the sizes, and whose Python would take the kernel apart."""

import math
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.library import _scoped_library

_UPSAMPLINGS = (
    *(
        f"{name}{rank}d"
        for name in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in (1, 2, 3)
    ),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)


@contextmanager
def symbolic_composites() -> Generator[None]:
    with _scoped_library("aten", "IMPL") as library:
        for packet in (getattr(torch.ops.aten, name) for name in _UPSAMPLINGS):
            library.impl(packet.vec, partial(_upsample, packet.default), "AutogradCPU")
        yield


def _upsample(kernel: Any, x: torch.Tensor, size: Sequence[int] | None, *rest: Any) -> torch.Tensor:
    """`F.interpolate` has checked that there is either a size or factors."""
    *align_corners, factors = rest
    if size is None:
        pairs = zip(x.shape[2:], factors, strict=True)
        size = [
            old * int(factor) if factor % 1 == 0 else math.floor(old * factor)
            for old, factor in pairs
        ]
    return kernel(x, size, *align_corners, *factors or ())
