"""Runs attention on the CPU as one call of torch's flash kernel for each slice of `slices.py`.

Where a query is in several slices, their results merge by their log-sum-exp.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardir.backend.kernels.attention.kernel import (
    Kernel,
    KernelSettings,
    Operands,
    as_last,
    aten,
    merge_,
    with_dense_rows,
    zeros_by_position,
)
from shardir.backend.kernels.attention.rectangles import Rectangle, ScoresSize
from shardir.backend.kernels.attention.slices import Slice, is_causal, is_full


class MaskedSlice(NamedTuple):
    """A `Slice` as the kernel takes it."""

    row: int
    queries: range
    keys: range
    is_causal: bool
    mask: Tensor | None
    is_first: bool
    """No earlier slice has any of its queries, so its result needs no merging."""


def with_masks(slices: list[Slice], size: ScoresSize, dtype: torch.dtype) -> list[MaskedSlice]:
    """Returns the slices with their masks, for queries of `dtype`."""
    is_taken = bytearray(size.rows * size.queries)
    found = []
    for part in slices:
        row, queries, keys, _ = part
        start = row * size.queries + queries.start
        stop = start + len(queries)
        is_first = is_taken.find(1, start, stop) < 0
        is_taken[start:stop] = b"\1" * len(queries)
        found.append(MaskedSlice(row, queries, keys, *_masks(part, dtype), is_first))
    return found


class Sliced(Kernel):
    """Attention as calls of the CPU's flash kernel on slices, which stand for all the masks."""

    def __init__(self, settings: KernelSettings, slices: Sequence[MaskedSlice]) -> None:
        super().__init__(settings)
        self.slices = slices

    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
        scale = self.settings.scale
        q, k, v = (_Parts(with_dense_rows(each)) for each in (x.q, x.k, x.v))
        out = _Parts(zeros_by_position(x.q))
        batch, heads, length, _ = x.q.shape
        lse = _Parts(out.whole.new_full((batch, length, heads), -math.inf).transpose(1, 2))
        for row, queries, keys, causal, mask, is_first in self.slices:
            operands = q.of(row, queries), k.of(row, keys), v.of(row, keys)
            part_out, part_lse = kernel(*operands, 0.0, causal, attn_mask=mask, scale=scale)
            if is_first:
                out.of(row, queries).copy_(part_out)
                lse.of(row, queries).copy_(part_lse)
            else:
                merge_(out.of(row, queries), lse.of(row, queries), part_out, part_lse)
        return out.whole.to(x.q.dtype), lse.whole if self.settings.is_part else as_last(lse.whole)

    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        scale = self.settings.scale
        grads, q, k, v, outs = (_Parts(with_dense_rows(t)) for t in (grad, x.q, x.k, x.v, out))
        lses = _Parts(lse)
        dq, dk, dv = (_Parts(zeros_by_position(each)) for each in (x.q, x.k, x.v))
        for row, queries, keys, causal, mask, _ in self.slices:
            operands = grads.of(row, queries), q.of(row, queries), k.of(row, keys), v.of(row, keys)
            saved = outs.of(row, queries), lses.of(row, queries)
            found = kernel(*operands, *saved, 0.0, causal, attn_mask=mask, scale=scale)
            dq.of(row, queries).add_(found[0])
            dk.of(row, keys).add_(found[1])
            dv.of(row, keys).add_(found[2])
        return tuple(total.whole.to(x.q.dtype) for total in (dq, dk, dv))


class _Parts:
    """Makes views of a tensor of `[batch, heads, length, ...]`, with one torch call for each."""

    def __init__(self, whole: Tensor) -> None:
        self.whole = whole
        _, self._heads, _, *self._rest = whole.shape
        self._strides = whole.stride()
        self._offset = whole.storage_offset()

    def of(self, row: int, positions: range) -> Tensor:
        strides = self._strides
        offset = self._offset + row * strides[0] + positions.start * strides[2]
        return self.whole.as_strided((1, self._heads, len(positions), *self._rest), strides, offset)


def _masks(part: Slice, dtype: torch.dtype) -> tuple[bool, Tensor | None]:
    """Returns the kernel's `is_causal` and `attn_mask`. The mask is one row where that will do."""
    _, queries, keys, shown = part
    only = shown[0] if len(shown) == 1 else None
    causal = only is not None and only.keys.start == keys.start and is_causal(only)
    if only is not None and (causal or is_full(only)):
        hides_added_keys = causal and len(queries) <= len(only.keys)
        if only.keys == keys or hides_added_keys:
            return causal, None
        mask = np.full((1, len(keys)), -np.inf, dtype=np.float32)
        mask[:, _within(only.keys, keys)] = 0
    else:
        mask = np.full((len(queries), len(keys)), -np.inf, dtype=np.float32)
        for each in shown:
            mask[_within(each.queries, queries), _within(each.keys, keys)] = _band_mask(each)
    return causal, torch.from_numpy(mask).to(dtype)


def _band_mask(rectangle: Rectangle) -> np.ndarray:
    """Returns a rectangle's additive mask, as a view of one number for each diagonal."""
    _, queries, keys, band = rectangle
    lowest, highest = rectangle.diagonals(band)
    corner = keys.start - queries.stop + 1
    diagonals = np.full(len(queries) + len(keys) - 1, -np.inf, dtype=np.float32)
    diagonals[lowest - corner : highest + 1 - corner] = 0
    step = diagonals.itemsize
    shape = len(queries), len(keys)
    return np.ndarray(shape, np.float32, diagonals, (len(queries) - 1) * step, (-step, step))


def _within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)
