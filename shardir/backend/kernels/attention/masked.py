"""Picks the cheapest way to run attention under its masks, given what the host knows of them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from shardir.backend.kernels.attention.choice import choose, prefers_flash, takes_cpu_flash
from shardir.backend.kernels.attention.kernel import Kernel, KernelSettings, Operands
from shardir.backend.kernels.attention.launches import launches_of
from shardir.backend.kernels.attention.rectangles import (
    ScoresSize,
    rectangles_of,
    whole_rows,
)
from shardir.backend.kernels.attention.sliced import MaskedSlice, Sliced, with_masks
from shardir.backend.kernels.attention.slices import beats_tiles, call_cost, slices_of
from shardir.backend.kernels.attention.tiled import TILE_SIZES, Tiled
from shardir.backend.kernels.attention.varlen import Offsets, Segmented
from shardir.dialects.aten.attention_masks import Band, Comparison


class KnownMasks:
    """What the host has worked out from an op's band, comparisons and padding.

    All layers share one, forward and backward, so a step works out its offsets or slices once.
    """

    def __init__(
        self,
        device: torch.device,
        size: ScoresSize,
        band: Band,
        comparisons: Sequence[Comparison[Tensor]] = (),
        padding: Tensor | None = None,
    ) -> None:
        """Takes CPU tensors. `padding` is the op's `attn_mask`, if that is one row of booleans."""
        self.comparisons = comparisons
        self.has_padding = padding is not None
        self._device = device
        self._size = size
        self._slices: dict[tuple[int, torch.dtype], list[MaskedSlice] | None] = {}
        if padding is not None:
            comparisons = [*comparisons, Comparison("eq", padding.new_ones(()), padding)]
        self._rectangles = rectangles_of(size, band, comparisons) if all(size) else None

    @cached_property
    def as_band(self) -> Band | None:
        """The band that hides just what all the masks hide, or None. A mask of ones has one."""
        if not self._rectangles:
            return None
        band = self._rectangles[0].band
        if self._rectangles != whole_rows(self._size, band):
            return None
        return band.within(self._size.queries, self._size.keys)

    @cached_property
    def launches(self) -> list[Offsets] | None:
        """The offsets for the variable-length kernel, or None if the masks are too irregular."""
        found = None if self._rectangles is None else launches_of(self._rectangles, self._size)
        return None if found is None else [Offsets.of(launch, self._device) for launch in found]

    def slices(self, q: Tensor) -> list[MaskedSlice] | None:
        """Returns the slices for the CPU's kernel and queries like `q`, or None if tiles suit."""
        cost = call_cost(q.shape[1] * q.shape[3], torch.get_num_threads())
        if (cost, q.dtype) not in self._slices:
            self._slices[cost, q.dtype] = self._arranged(cost, q.dtype)
        return self._slices[cost, q.dtype]

    def _arranged(self, cost: int, dtype: torch.dtype) -> list[MaskedSlice] | None:
        if self._rectangles is None:
            return None
        found = slices_of(self._rectangles, self._size, cost)
        if not beats_tiles(found, self._size, cost, TILE_SIZES["cpu"]):
            return None
        return with_masks(found, self._size, dtype)


def kernel_for(
    x: Operands, band: Band, known: KnownMasks | None, settings: KernelSettings
) -> tuple[Kernel, Operands]:
    """Returns the kernel for an op's masks, and the operands to give it.

    Those lack the masks that turn out to be no more than a band.
    """
    if known is not None:
        if known.as_band is not None:
            band = known.as_band
            x = x._replace(attn_mask=None if known.has_padding else x.attn_mask, comparisons=())
        if _needs_offsets(x, band, known):
            if prefers_flash(x, settings) and known.launches:
                return Segmented(settings, known.launches), x
            if takes_cpu_flash(x, settings) and (slices := known.slices(x.q)) is not None:
                return Sliced(settings, slices), x
    if not needs_tiles(band, bool(x.comparisons), settings):
        return choose(x, replace(settings, is_causal=band.highest == 0)), x
    on_host = x.comparisons if x.q.is_cpu else known and known.comparisons
    return Tiled(settings, band, on_host), x


def needs_tiles(band: Band, has_comparisons: bool, settings: KernelSettings) -> bool:
    """Whether a single launch of a dense kernel will not do."""
    return band not in (Band(), Band(None, 0)) or has_comparisons or settings.is_part


def _needs_offsets(x: Operands, band: Band, known: KnownMasks) -> bool:
    """Whether offsets or slices can stand for all masks, and those are more than a triangle.

    The dense kernels take a triangle as it is.
    """
    if x.attn_mask is not None:
        return known.has_padding
    return bool(x.comparisons) or band.lowest is not None
