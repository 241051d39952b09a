"""Upsampling with symbolic sizes.

These composite ops fix the sizes in torch's C++, and its Python versions take the kernel apart.
They run above autograd, where no dispatch mode sees them, so a trace overrides them in the
dispatcher.
"""

import math
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.library import _scoped_library

_UPSAMPLINGS = (
    "upsample_nearest1d",
    "upsample_nearest2d",
    "upsample_nearest3d",
    "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d",
    "_upsample_nearest_exact3d",
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_bicubic2d",
    "upsample_trilinear3d",
    "_upsample_bilinear2d_aa",
    "_upsample_bicubic2d_aa",
)


@contextmanager
def symbolic_composites() -> Generator[None]:
    """In this block, upsampling keeps its kernel and its symbolic sizes."""
    with _scoped_library("aten", "IMPL") as library:
        for packet in (getattr(torch.ops.aten, name) for name in _UPSAMPLINGS):
            library.impl(packet.vec, partial(_upsample, packet.default), "AutogradCPU")
        yield


def _upsample(kernel: Any, x: torch.Tensor, size: Sequence[int] | None, *rest: Any) -> torch.Tensor:
    """Calls the kernel with an output size. `F.interpolate` gives either that or the factors."""
    *align_corners, factors = rest
    if size is None:
        pairs = zip(x.shape[2:], factors, strict=True)
        size = [
            old * int(factor) if factor % 1 == 0 else math.floor(old * factor)
            for old, factor in pairs
        ]
    return kernel(x, size, *align_corners, *factors or ())
