"""Covering the scores that masks leave visible with tiles, each of which a fused kernel can take."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from shardir.dialects.aten.attention_masks import Band, Comparison

_CELLS_IN_A_MASK = 2
"""How wide a tile with a mask may be. The mask has an element for each of its scores."""


class Cell(IntEnum):
    """How much of a square of scores is seen. The least of several masks' verdicts holds."""

    HIDDEN = 0
    MIXED = 1
    SEEN = 2


Grid = Sequence[Sequence[int]]
"""A `Cell` for each square of scores, by row."""


class Tile(NamedTuple):
    queries: range
    keys: range
    is_causal: bool = False
    """The kernel hides what lies above the tile's own diagonal."""
    needs_mask: bool = False
    """The band and the comparisons hide some of it."""


def triangle(queries: int, keys: int, highest: int | None) -> list[Tile]:
    """The tiles of a band with no lower bound: the keys that every query sees, and a causal rest."""
    if highest is None:
        return [Tile(range(queries), range(keys))]
    common = Tile(range(queries), range(max(highest, 0)))
    rest = Tile(range(max(-highest, 0), queries), range(max(highest, 0), min(keys, queries + highest)), is_causal=True)
    return [tile for tile in (common, rest) if tile.queries and tile.keys]


def rows(queries: int, keys: int, band: Band, size: int) -> list[Tile]:
    """Tiles of `size` queries, each with all the keys that they see."""
    tiles = (Tile(part, band.keys_of(part, keys), needs_mask=True) for part in _cut(range(queries), size))
    return [tile for tile in tiles if tile.keys]


def squares(queries: int, keys: int, band: Band, size: int, grid: Grid | None) -> Iterator[Tile]:
    """Leaves out the hidden squares of `size` scores a side, and joins neighbours that are alike."""
    for row in rows(queries, keys, band, size):
        parts = _cut(row.keys, size)
        cells = [min(_in_band(band, row.queries, part), _in_grid(grid, row.queries, part, size)) for part in parts]
        for cell, group in groupby(zip(cells, parts, strict=True), key=lambda pair: pair[0]):
            alike = [part for _, part in group]
            width = len(alike) if cell == Cell.SEEN else _CELLS_IN_A_MASK
            for at in range(0, len(alike), width) if cell != Cell.HIDDEN else ():
                joined = range(alike[at].start, alike[at : at + width][-1].stop)
                yield Tile(row.queries, joined, needs_mask=cell == Cell.MIXED)


def read_grid(comparisons: Sequence[Comparison[Tensor]], queries: int, keys: int, size: int) -> Grid:
    """Judges each square by the least and the greatest numbers of its queries and keys, over all samples and heads."""
    possible = certain = torch.ones((), dtype=torch.bool, device=comparisons[0].by_key.device)
    for relation, by_query, by_key in comparisons:
        query_low, query_high = (x.unsqueeze(-1) for x in _ranges(by_query.squeeze(-1), queries, size))
        key_low, key_high = (x.unsqueeze(-2) for x in _ranges(by_key.squeeze(-2), keys, size))
        for name in ("le", "ge") if relation == "eq" else (relation,):
            holds = getattr(torch, name)
            easiest, hardest = holds(key_low, query_high), holds(key_high, query_low)
            if name in ("ge", "gt"):
                easiest, hardest = hardest, easiest
            possible, certain = possible & easiest, certain & hardest
    return (possible.any((0, 1)).int() + certain.all((0, 1))).tolist()


def unread_grid(queries: int, keys: int, size: int) -> Grid:
    return [[Cell.MIXED] * len(range(0, keys, size))] * len(range(0, queries, size))


def _ranges(numbers: Tensor, length: int, size: int) -> tuple[Tensor, Tensor]:
    """The least and the greatest of each `size` numbers along the last dim."""
    index = torch.arange(length + -length % size, device=numbers.device).clamp_(max=numbers.shape[-1] - 1)
    parts = numbers[..., index].unflatten(-1, (-1, size))
    return parts.amin(-1), parts.amax(-1)


def _in_band(band: Band, queries: range, keys: range) -> Cell:
    is_cut = band.between(queries.start, keys.start).within(len(queries), len(keys)).is_bounded
    return Cell.MIXED if is_cut else Cell.SEEN


def _in_grid(grid: Grid | None, queries: range, keys: range, size: int) -> int:
    return Cell.SEEN if grid is None else grid[queries.start // size][keys.start // size]


def _cut(indices: range, size: int) -> list[range]:
    """At the multiples of `size`."""
    starts = range(indices.start - indices.start % size, indices.stop, size)
    return [range(max(start, indices.start), min(start + size, indices.stop)) for start in starts]
