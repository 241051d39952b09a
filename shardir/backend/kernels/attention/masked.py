"""The cheapest way to run attention under its masks, given what the host knows of them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from shardir.backend.kernels.attention.choice import choose, prefers_flash
from shardir.backend.kernels.attention.kernel import Kernel, Operands, Settings
from shardir.backend.kernels.attention.rectangles import Extent, Rectangle, rectangles_of
from shardir.backend.kernels.attention.segments import launches_of
from shardir.backend.kernels.attention.tiled import Tiled
from shardir.backend.kernels.attention.varlen import Offsets, Segmented
from shardir.dialects.aten.attention_masks import Band, Comparison


class KnownMasks:
    """An op's band, comparisons and padding, with their tensors on the host.

    All layers share one, forward and backward, so a step works out its offsets once.
    """

    def __init__(
        self,
        device: torch.device,
        extent: Extent,
        band: Band,
        comparisons: Sequence[Comparison[Tensor]] = (),
        present: Tensor | None = None,
    ) -> None:
        """`present` is the op's `attn_mask`, if that is one row of booleans which all queries share."""
        self.comparisons = comparisons
        self.has_attn_mask = present is not None
        self._device = device
        self._extent = extent
        padding = [] if present is None else [Comparison("eq", present.new_ones(()), present)]
        self._rectangles = rectangles_of(extent, band, [*comparisons, *padding]) if all(extent) else None

    @cached_property
    def as_band(self) -> Band | None:
        """The band that hides just what all the masks hide, if there is one, as there is for a mask of ones."""
        if not self._rectangles:
            return None
        rows, queries, keys = self._extent
        band = self._rectangles[0].band
        alike = [Rectangle(row, range(queries), range(keys), band) for row in range(rows)]
        return band.within(queries, keys) if self._rectangles == alike else None

    @cached_property
    def launches(self) -> list[Offsets] | None:
        """The offsets for the variable-length kernel, or None if the masks are too irregular for it."""
        found = None if self._rectangles is None else launches_of(self._rectangles, self._extent)
        return None if found is None else [Offsets.of(launch, self._device) for launch in found]


def kernel_for(x: Operands, band: Band, known: KnownMasks | None, settings: Settings) -> tuple[Kernel, Operands]:
    """Returns the kernel, and the operands to give it, without the masks that turn out to be no more than a band."""
    if known is not None and known.as_band is not None:
        band = known.as_band
        x = x._replace(attn_mask=None if known.has_attn_mask else x.attn_mask, comparisons=())
    if known is not None and _needs_offsets(x, band, known) and prefers_flash(x, settings) and known.launches:
        return Segmented(settings, known.launches), x
    if not needs_tiles(band, bool(x.comparisons), settings):
        return choose(x, replace(settings, is_causal=band.highest == 0)), x
    on_host = x.comparisons if x.q.is_cpu else known and known.comparisons
    return Tiled(settings, band, on_host), x


def needs_tiles(band: Band, has_comparisons: bool, settings: Settings) -> bool:
    """Whether one launch of a kernel without offsets cannot do."""
    return band not in (Band(), Band(None, 0)) or has_comparisons or settings.is_part


def _needs_offsets(x: Operands, band: Band, known: KnownMasks) -> bool:
    """Whether offsets can stand for all masks, and those are more than a triangle, which the dense kernels take."""
    if x.attn_mask is not None:
        return known.has_attn_mask
    return bool(x.comparisons) or band.lowest is not None
