"""Attention under masks that no one launch takes: a band of diagonals, or comparisons of queries and keys.

A fused kernel runs on each tile of scores that is not hidden, and the results merge by their log-sum-exp. Only one
tile's mask exists at a time.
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
    Operands,
    Settings,
    as_last,
    merge_,
    narrowed,
    sees_nothing,
    with_rank_4,
)
from shardir.backend.kernels.attention.tiles import Tile
from shardir.dialects.aten.attention_masks import Band, Comparison

TILE_SIZES = {"cpu": 512, "cuda": 2048}
"""Queries in a tile. Smaller tiles skip more, but a GPU needs larger ones to stay busy."""


class Tiled(Kernel):
    def __init__(self, settings: Settings, band: Band, on_host: Sequence[Comparison[Tensor]] | None) -> None:
        """`on_host` has the operands' comparisons on the CPU. Without them, only what the band hides is skipped."""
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
        comparisons = _with_rank_4(x.comparisons)
        for index, tile in enumerate(self._tiles(x, comparisons)):
            mask, dropped = (m if m is None else _of_scores(m, tile) for m in (x.attn_mask, x.dropout_mask))
            if tile.needs_mask:
                mask = _hiding(mask, self._seen(comparisons, tile, x.q.device))
            part = Operands(_of_queries(x.q, tile), _of_keys(x.k, tile), _of_keys(x.v, tile), mask, dropped)
            settings = replace(self.settings.of_tile(index), is_causal=tile.is_causal, is_part=True)
            yield tile, part, choose(part, settings)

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
        elif max(queries, keys) > size and self.on_host:
            grid = tiles.read_grid(_with_rank_4(self.on_host), queries, keys, size)
        else:
            grid = tiles.unread_grid(queries, keys, size)
        return list(tiles.squares(queries, keys, band, size, grid))

    def _seen(self, comparisons: list[Comparison[Tensor]], tile: Tile, device: torch.device) -> Tensor:
        shape = len(tile.queries), len(tile.keys)
        lowest, highest = self.band.between(tile.queries.start, tile.keys.start).within(*shape)
        seen = torch.ones(shape, dtype=torch.bool, device=device)
        seen = seen if lowest is None else seen.triu_(lowest)
        seen = seen if highest is None else seen.tril_(highest)
        compared = (getattr(torch, name)(_of_scores(b, tile), _of_scores(a, tile)) for name, a, b in comparisons)
        return with_rank_4(reduce(torch.logical_and, compared, seen))


def _with_rank_4(comparisons: Sequence[Comparison[Tensor]]) -> list[Comparison[Tensor]]:
    return [Comparison(name, with_rank_4(by_query), with_rank_4(by_key)) for name, by_query, by_key in comparisons]


def _hiding(mask: Tensor | None, seen: Tensor) -> Tensor:
    if mask is None or mask.dtype == torch.bool:
        return seen if mask is None else seen & mask
    return torch.where(seen, mask, -math.inf)


def _of_queries(x: Tensor, tile: Tile) -> Tensor:
    return x.narrow(2, tile.queries.start, len(tile.queries))


def _of_keys(x: Tensor, tile: Tile) -> Tensor:
    return x.narrow(2, tile.keys.start, len(tile.keys))


def _of_scores(x: Tensor, tile: Tile) -> Tensor:
    return narrowed(with_rank_4(x), {2: tile.queries, 3: tile.keys})


_SELECTORS = (_of_queries, _of_keys, _of_keys, _of_scores)
"""The part of each gradient that a tile adds to."""
