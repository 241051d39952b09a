"""Runs attention tile by tile, under a band of diagonals or comparisons that no dense kernel takes.

A fused kernel runs on each tile of scores that is not hidden, and the results merge by their
log-sum-exp. Only one tile's mask exists at a time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from shardir.backend.kernels.attention import tiles
from shardir.backend.kernels.attention.choice import choose
from shardir.backend.kernels.attention.kernel import (
    Kernel,
    KernelSettings,
    Operands,
    as_last,
    merge_,
    narrowed,
    sees_nothing,
    with_rank_4,
    zeros_by_position,
)
from shardir.backend.kernels.attention.tiles import ScoreTile
from shardir.dialects.aten.attention_masks import Band, Comparison

TILE_SIZES = {"cpu": 512, "cuda": 2048}
"""Queries in a tile. Smaller tiles skip more, but a GPU needs larger ones to stay busy."""


class Tiled(Kernel):
    """Attention as one launch of a dense kernel for each visible tile."""

    def __init__(
        self, settings: KernelSettings, band: Band, on_host: Sequence[Comparison[Tensor]] | None
    ) -> None:
        """`on_host` has the comparisons on the CPU. Without it, only the band skips tiles."""
        super().__init__(settings)
        self.band = band
        self.on_host = on_host

    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        batch, heads, queries, _ = x.q.shape
        wide = torch.promote_types(x.q.dtype, torch.float32)
        out = x.q.new_zeros(batch, queries, heads, x.v.shape[-1], dtype=wide).transpose(1, 2)
        lse = x.q.new_full((batch, heads, queries), -math.inf, dtype=wide)
        for tile, part, kernel in self._parts(x):
            part_out, part_lse = kernel.forward(part)
            if part.attn_mask is not None:
                blind = sees_nothing(part.attn_mask, len(tile.queries), tile.is_causal)
                part_out = part_out.masked_fill_(blind, 0)
                part_lse = part_lse.masked_fill(blind[..., 0], -math.inf)
            merge_(_of_queries(out, tile), _of_queries(lse, tile), part_out, part_lse)
        return out.to(x.q.dtype), lse if self.settings.is_part else as_last(lse)

    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        inputs = [x.q, x.k, x.v]
        totals = list(map(zeros_by_position, inputs))
        if x.attn_mask is not None and self.settings.mask_needs_gradient:
            inputs.append(x.attn_mask)
            wide = torch.promote_types(x.attn_mask.dtype, torch.float32)
            totals.append(x.attn_mask.new_zeros(x.attn_mask.shape, dtype=wide))
        for tile, part, kernel in self._parts(x):
            gradients = kernel.backward(part, *(_of_queries(t, tile) for t in (grad, out, lse)))
            for total, select, gradient in zip(totals, _SELECTORS, gradients, strict=False):
                select(total, tile).add_(gradient)
        return tuple(total.to(t.dtype) for total, t in zip(totals, inputs, strict=True))

    def _parts(self, x: Operands) -> Iterator[tuple[ScoreTile, Operands, Kernel]]:
        """Yields each tile, with its part of the operands and its kernel.

        The forward and the backward get the same, so that each tile draws one dropout mask in both.
        """
        if not x.q.shape[:3].numel() * x.k.shape[2]:
            return
        comparisons = _with_rank_4(x.comparisons)
        for index, tile in enumerate(self._tiles(x, comparisons)):
            mask = None if x.attn_mask is None else _of_scores(x.attn_mask, tile)
            dropped = None if x.dropout_mask is None else _of_scores(x.dropout_mask, tile)
            if tile.needs_mask:
                mask = _combined(mask, self._seen(comparisons, tile, x.q.device))
            qkv = _of_queries(x.q, tile), _of_keys(x.k, tile), _of_keys(x.v, tile)
            part = Operands(*qkv, mask, dropped)
            settings = replace(self.settings.of_tile(index), is_causal=tile.is_causal, is_part=True)
            yield tile, part, choose(part, settings)

    def _tiles(self, x: Operands, comparisons: list[Comparison[Tensor]]) -> list[ScoreTile]:
        """Returns tiles that cover each visible score once."""
        queries = x.q.shape[2]
        keys = x.k.shape[2]
        size = TILE_SIZES.get(x.q.device.type, TILE_SIZES["cuda"])
        band = self.band.within(queries, keys)
        # A bias such as `finfo.min` rounds a row's log-sum-exp too coarsely to merge by, so under a
        # bias each row stays in one piece.
        has_bias = x.attn_mask is not None and x.attn_mask.is_floating_point()
        if has_bias and (band.is_bounded or comparisons):
            return tiles.rows(queries, keys, band, size)
        if not comparisons and band.lowest is None:
            return tiles.triangle(queries, keys, band.highest)
        if band.lowest is not None and band.highest is not None:
            # Tiles as narrow as the window waste few scores, down to a quarter of the usual size.
            window = band.highest - band.lowest + 1
            size = min(size, max(window, math.ceil(size / 4)))
        if not comparisons:
            grid = None
        elif max(queries, keys) > size and self.on_host:
            grid = tiles.read_grid(_with_rank_4(self.on_host), queries, keys, size)
        else:
            grid = tiles.unread_grid(queries, keys, size)
        return list(tiles.squares(queries, keys, band, size, grid))

    def _seen(
        self, comparisons: list[Comparison[Tensor]], tile: ScoreTile, device: torch.device
    ) -> Tensor:
        """Returns the mask of the scores in a tile that the band and the comparisons show."""
        shape = len(tile.queries), len(tile.keys)
        lowest, highest = self.band.between(tile.queries.start, tile.keys.start).within(*shape)
        seen = torch.ones(shape, dtype=torch.bool, device=device)
        seen = seen if lowest is None else seen.triu_(lowest)
        seen = seen if highest is None else seen.tril_(highest)
        compared = (
            getattr(torch, relation)(_of_scores(by_key, tile), _of_scores(by_query, tile))
            for relation, by_query, by_key in comparisons
        )
        return with_rank_4(reduce(torch.logical_and, compared, seen))


def _with_rank_4(comparisons: Sequence[Comparison[Tensor]]) -> list[Comparison[Tensor]]:
    return [
        Comparison(name, with_rank_4(by_query), with_rank_4(by_key))
        for name, by_query, by_key in comparisons
    ]


def _combined(mask: Tensor | None, seen: Tensor) -> Tensor:
    """Returns a mask that also hides the scores where `seen` is false."""
    if mask is None:
        return seen
    return seen & mask if mask.dtype == torch.bool else torch.where(seen, mask, -math.inf)


def _of_queries(x: Tensor, tile: ScoreTile) -> Tensor:
    return x.narrow(2, tile.queries.start, len(tile.queries))


def _of_keys(x: Tensor, tile: ScoreTile) -> Tensor:
    return x.narrow(2, tile.keys.start, len(tile.keys))


def _of_scores(x: Tensor, tile: ScoreTile) -> Tensor:
    return narrowed(with_rank_4(x), {2: tile.queries, 3: tile.keys})


_SELECTORS = (_of_queries, _of_keys, _of_keys, _of_scores)
"""The part of each gradient that a tile adds to."""
