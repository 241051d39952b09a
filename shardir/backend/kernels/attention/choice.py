"""Chooses the dense kernel for a device, dtype and shape.

On CUDA it is the one that eager PyTorch would run.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend

from shardir.backend.kernels.attention.blockwise import Blockwise
from shardir.backend.kernels.attention.cpu import CpuFlash
from shardir.backend.kernels.attention.cuda import ALIGNMENT, Cudnn, Efficient, Flash
from shardir.backend.kernels.attention.kernel import Kernel, KernelSettings, Operands
from shardir.interop.private.sdpa_backends import Backends, first_that_fits

_CUDA_KERNELS: dict[SDPBackend, type[Kernel]] = {
    SDPBackend.CUDNN_ATTENTION: Cudnn,
    SDPBackend.FLASH_ATTENTION: Flash,
    SDPBackend.EFFICIENT_ATTENTION: Efficient,
    SDPBackend.MATH: Blockwise,
}
_LAST_RESORTS = (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)
_MAX_DROPOUT_BATCH = 65535
"""The memory-efficient kernel cuts a larger batch into several launches, and refuses dropout."""
_MAX_REMEMBERED = 4096


class _Problem(NamedTuple):
    """All that torch's choice of kernel depends on, as a key for remembering it.

    Strides are left out, since each of our kernels mends those that it cannot take.
    """

    device: torch.device
    dtype: torch.dtype
    shapes: tuple[tuple[int, ...], ...]
    """The shapes of the query, the key and the value."""
    is_masked: bool
    is_mask_trained: bool
    dropout_p: float
    is_causal: bool


def choose(x: Operands, settings: KernelSettings) -> Kernel:
    """Returns the kernel for these operands.

    A forward and its backward get the same one. Dropout needs that, since each kernel draws in its
    own way.
    """
    if not _is_fusable(x, settings):
        return Blockwise(settings)
    if x.q.is_cuda:
        return _CUDA_KERNELS[_backend_for(_problem(x, settings), settings.backends)](settings)
    return CpuFlash(settings) if _suits_cpu_flash(x, settings) else Blockwise(settings)


def prefers_flash(x: Operands, settings: KernelSettings) -> bool:
    """Whether flash would run these operands without their masks, if cuDNN is left aside."""
    if not x.q.is_cuda or not _is_fusable(x, settings):
        return False
    problem = _problem(x._replace(attn_mask=None), replace(settings, is_causal=False))
    others = tuple(
        backend for backend in settings.backends if backend != SDPBackend.CUDNN_ATTENTION
    )
    return _backend_for(problem, others) == SDPBackend.FLASH_ATTENTION


def takes_cpu_flash(x: Operands, settings: KernelSettings) -> bool:
    """Whether the CPU's flash kernel can run these operands."""
    return _suits_cpu_flash(x, settings) and _is_fusable(x, settings)


def _is_fusable(x: Operands, settings: KernelSettings) -> bool:
    """Whether any fused kernel could run these operands."""
    is_empty = 0 in x.q.shape + x.k.shape + x.v.shape
    reads_dropout_mask = settings.dropout_p and settings.generator is None
    has_one_batch = x.q.shape[0] == x.k.shape[0] == x.v.shape[0]
    return has_one_batch and not is_empty and not reads_dropout_mask


def _suits_cpu_flash(x: Operands, settings: KernelSettings) -> bool:
    values_match = x.q.shape[-1] == x.v.shape[-1] and x.k.shape[1] == x.v.shape[1]
    return (
        x.q.is_cpu and values_match and not settings.dropout_p and not settings.mask_needs_gradient
    )


def _problem(x: Operands, settings: KernelSettings) -> _Problem:
    return _Problem(
        device=x.q.device,
        dtype=x.q.dtype,
        shapes=(x.q.shape, x.k.shape, x.v.shape),
        is_masked=x.attn_mask is not None,
        is_mask_trained=settings.mask_may_be_trained,
        dropout_p=settings.dropout_p,
        is_causal=settings.is_causal,
    )


@lru_cache(_MAX_REMEMBERED)
def _backend_for(problem: _Problem, backends: Backends) -> SDPBackend:
    if problem.dropout_p and problem.shapes[0][0] > _MAX_DROPOUT_BATCH:
        return SDPBackend.MATH
    chosen = _ask_torch(problem, backends)
    if chosen != SDPBackend.MATH:
        return chosen
    # Eager PyTorch would now keep a whole matrix of scores. But our `Efficient` repeats grouped
    # heads and pads their size, so ask again with those shapes.
    heads = problem.shapes[0][1]
    shapes = tuple(
        (batch, heads, length, size + -size % ALIGNMENT)
        for batch, _, length, size in problem.shapes
    )
    last_resorts = tuple(each for each in backends if each in _LAST_RESORTS)
    return _ask_torch(problem._replace(shapes=shapes), last_resorts)


def _ask_torch(problem: _Problem, backends: Backends) -> SDPBackend:
    """Returns the first of `backends` that torch finds fit for the problem and its backward.

    Torch reads only metadata, so the operands are stand-ins with the memory of one row.
    """

    def stand_in(shape: tuple[int, ...], is_trained: bool) -> torch.Tensor:
        tensor = torch.empty_strided(
            shape, (0, 0, 0, 1), dtype=problem.dtype, device=problem.device
        )
        return tensor.requires_grad_(is_trained)

    q, k, v = (stand_in(shape, is_trained=True) for shape in problem.shapes)
    scores_shape = (*q.shape[:3], k.shape[2])
    mask = stand_in(scores_shape, problem.is_mask_trained) if problem.is_masked else None
    with torch.enable_grad():
        return first_that_fits(backends, q, k, v, mask, problem.dropout_p, problem.is_causal)
