"""Attention under masks that no fused kernel takes: a band of diagonals, or comparisons of queries and keys.

A fused kernel runs on each tile of scores that is not hidden, and the results merge by their log-sum-exp. Only one
tile's mask exists at a time.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor

from shardir.backend.kernels.attention import tiles
from shardir.backend.kernels.attention.kernel import Kernel, Operands, Settings, narrowed, with_rank_4
from shardir.backend.kernels.attention.tiles import Tile
from shardir.dialects.aten.attention_masks import Band, Comparison

TILE_SIZES = {"cpu": 512, "cuda": 2048}
"""Queries in a tile. Smaller tiles skip more, but a GPU needs larger ones to stay busy."""


class Tiled(Kernel):
    def __init__(self, settings: Settings, band: Band, kernel_for: Callable[[Operands, Settings], Kernel]) -> None:
        super().__init__(settings)
        self.band, self.kernel_for = band, kernel_for

    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        batch, heads, queries, _ = x.q.shape
        wide = torch.promote_types(x.q.dtype, torch.float32)
        out = x.q.new_zeros(batch, queries, heads, x.v.shape[-1], dtype=wide).transpose(1, 2)
        lse = x.q.new_full((batch, heads, queries), -math.inf, dtype=wide)
        for tile, part, kernel in self._parts(x):
            part_out, part_lse = kernel.forward(part)
            if part.attn_mask is not None:
                blind = _sees_nothing(part.attn_mask, tile)
                part_out, part_lse = part_out.masked_fill_(blind, 0), part_lse.masked_fill(blind[..., 0], -math.inf)
            merge_(_of_queries(out, tile), _of_queries(lse, tile), part_out, part_lse)
        return out.to(x.q.dtype), lse if self.settings.is_part else as_last(lse)

    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        inputs = [x.q, x.k, x.v, *([x.attn_mask] if x.attn_mask is not None else [])]
        inputs = inputs[: 3 + self.settings.mask_needs_gradient]
        totals = [t.new_zeros(t.shape, dtype=torch.promote_types(t.dtype, torch.float32)) for t in inputs]
        for tile, part, kernel in self._parts(x):
            gradients = kernel.backward(part, *(_of_queries(t, tile) for t in (grad, out, lse)))
            for total, select, gradient in zip(totals, _SELECTORS, gradients, strict=False):
                select(total, tile).add_(gradient)
        return tuple(total.to(t.dtype) for total, t in zip(totals, inputs, strict=True))

    def _parts(self, x: Operands) -> Iterator[tuple[Tile, Operands, Kernel]]:
        """The same for the forward and the backward, so that each tile draws the same dropout mask in both."""
        if not x.q.shape[:3].numel() * x.k.shape[2]:
            return
        comparisons = [Comparison(name, with_rank_4(a), with_rank_4(b)) for name, a, b in x.comparisons]
        for index, tile in enumerate(self._tiles(x, comparisons)):
            mask, dropped = (m if m is None else _of_scores(m, tile) for m in (x.attn_mask, x.dropout_mask))
            if tile.needs_mask:
                mask = _hiding(mask, self._seen(comparisons, tile, x.q.device))
            part = Operands(_of_queries(x.q, tile), _of_keys(x.k, tile), _of_keys(x.v, tile), mask, dropped)
            generator = self.settings.generator and partial(self.settings.generator, tile=index)
            settings = replace(self.settings, is_causal=tile.is_causal, is_part=True, generator=generator)
            yield tile, part, self.kernel_for(part, settings)

    def _tiles(self, x: Operands, comparisons: list[Comparison[Tensor]]) -> list[Tile]:
        queries, keys, size = x.q.shape[2], x.k.shape[2], TILE_SIZES.get(x.q.device.type, TILE_SIZES["cuda"])
        band = self.band.within(queries, keys)
        # A bias such as `finfo.min` rounds a row's log-sum-exp too coarsely to merge by, so its rows stay in one piece.
        has_bias = x.attn_mask is not None and x.attn_mask.is_floating_point()
        if has_bias and (band.is_bounded or comparisons):
            return tiles.rows(queries, keys, band, size)
        if not comparisons and band.lowest is None:
            return tiles.triangle(queries, keys, band.highest)
        if band.lowest is not None and band.highest is not None:
            size = min(size, max(band.highest - band.lowest + 1, -(-size // 4)))
        if not comparisons:
            grid = None
        elif max(queries, keys) > size and self._may_read(x.q):
            grid = tiles.read_grid(comparisons, queries, keys, size)
        else:
            grid = tiles.unread_grid(queries, keys, size)
        return list(tiles.squares(queries, keys, band, size, grid))

    def _may_read(self, x: Tensor) -> bool:
        """A CUDA graph needs the same tiles at every step, and with dropout also those of the step before it."""
        if type(x) is not Tensor:  # a fake tensor has no values
            return False
        return not x.is_cuda or not (self.settings.generator or torch.cuda.is_current_stream_capturing())

    def _seen(self, comparisons: list[Comparison[Tensor]], tile: Tile, device: torch.device) -> Tensor:
        shape = len(tile.queries), len(tile.keys)
        lowest, highest = self.band.between(tile.queries.start, tile.keys.start).within(*shape)
        seen = torch.ones(shape, dtype=torch.bool, device=device)
        seen = seen if lowest is None else seen.triu_(lowest)
        seen = seen if highest is None else seen.tril_(highest)
        compared = (getattr(torch, name)(_of_scores(b, tile), _of_scores(a, tile)) for name, a, b in comparisons)
        return with_rank_4(reduce(torch.logical_and, compared, seen))


def merge_(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Adds the result over more keys to `out` and `lse`."""
    share = torch.sigmoid(other_lse - lse).masked_fill_(other_lse.isneginf(), 0)
    out.lerp_(other_out.to(out.dtype), share.unsqueeze(-1))
    lse.copy_(torch.logaddexp(lse, other_lse))


def as_last(lse: Tensor) -> Tensor:
    """The backward kernels subtract `lse` from scores of minus infinity, so a row without keys needs a finite one."""
    return lse.masked_fill(lse.isneginf(), 0)


def _hiding(mask: Tensor | None, seen: Tensor) -> Tensor:
    if mask is None or mask.dtype == torch.bool:
        return seen if mask is None else seen & mask
    return torch.where(seen, mask, -math.inf)


def _sees_nothing(mask: Tensor, tile: Tile) -> Tensor:
    """For each query. Kernels do not agree on what they give for such a row."""
    seen = mask if mask.dtype == torch.bool else ~mask.isneginf()
    if not tile.is_causal:
        return seen.view(torch.uint8).amax(-1, keepdim=True) == 0
    found, first = seen.view(torch.uint8).max(-1, keepdim=True)
    return (found == 0) | (first > torch.arange(len(tile.queries), device=mask.device).unsqueeze(-1))


def _of_queries(x: Tensor, tile: Tile) -> Tensor:
    return x.narrow(2, tile.queries.start, len(tile.queries))


def _of_keys(x: Tensor, tile: Tile) -> Tensor:
    return x.narrow(2, tile.keys.start, len(tile.keys))


def _of_scores(x: Tensor, tile: Tile) -> Tensor:
    return narrowed(with_rank_4(x), {2: tile.queries, 3: tile.keys})


_SELECTORS = (_of_queries, _of_keys, _of_keys, _of_scores)
"""The part of each gradient that a tile adds to."""
