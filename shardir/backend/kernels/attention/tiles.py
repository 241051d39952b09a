"""Covers the scores that masks leave visible with tiles, each of which a dense kernel can take."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from shardir.dialects.aten.attention_masks import Band, Comparison

_CELLS_IN_A_MASK = 2
"""How many squares wide a tile with a mask may be. The mask has an element for each score."""


class Cell(IntEnum):
    """How much of a square of scores is seen. The least of several masks' verdicts holds."""

    HIDDEN = 0
    MIXED = 1
    SEEN = 2


Grid = Sequence[Sequence[int]]
"""A `Cell` for each square of scores, by row."""


class ScoreTile(NamedTuple):
    """A rectangle of scores, for all samples and heads, that one launch of a kernel computes."""

    queries: range
    keys: range
    is_causal: bool = False
    """The kernel hides what lies above the tile's own diagonal."""
    needs_mask: bool = False
    """The band and the comparisons hide some of it."""


def triangle(queries: int, keys: int, highest: int | None) -> list[ScoreTile]:
    """Returns the tiles of a band with no lower bound: the keys that all see, and a causal rest."""
    if highest is None:
        return [ScoreTile(range(queries), range(keys))]
    common = ScoreTile(range(queries), range(max(highest, 0)))
    seeing = range(max(-highest, 0), queries)
    seen = range(max(highest, 0), min(keys, queries + highest))
    rest = ScoreTile(seeing, seen, is_causal=True)
    return [tile for tile in (common, rest) if tile.queries and tile.keys]


def rows(queries: int, keys: int, band: Band, size: int) -> list[ScoreTile]:
    """Returns tiles of `size` queries, each with all the keys that those see."""
    parts = _cut(range(queries), size)
    tiles = (ScoreTile(part, band.keys_of(part, keys), needs_mask=True) for part in parts)
    return [tile for tile in tiles if tile.keys]


def squares(
    queries: int, keys: int, band: Band, size: int, grid: Grid | None
) -> Iterator[ScoreTile]:
    """Cuts the scores into squares of `size` a side, and yields tiles for those not hidden.

    Neighbours in a row that are alike join into one tile.
    """
    for row in rows(queries, keys, band, size):
        parts = _cut(row.keys, size)
        cells = [
            min(_in_band(band, row.queries, part), _in_grid(grid, row.queries, part, size))
            for part in parts
        ]
        for cell, group in groupby(zip(cells, parts, strict=True), key=lambda pair: pair[0]):
            if cell == Cell.HIDDEN:
                continue
            alike = [part for _, part in group]
            width = len(alike) if cell == Cell.SEEN else _CELLS_IN_A_MASK
            for at in range(0, len(alike), width):
                joined = range(alike[at].start, alike[at : at + width][-1].stop)
                yield ScoreTile(row.queries, joined, needs_mask=cell == Cell.MIXED)


def read_grid(
    comparisons: Sequence[Comparison[Tensor]], queries: int, keys: int, size: int
) -> Grid:
    """Returns how much of each square the comparisons show, over all samples and heads.

    It judges a square only by the least and the greatest numbers of its queries and of its keys.
    """
    possible = certain = torch.ones((), dtype=torch.bool, device=comparisons[0].by_key.device)
    for relation, by_query, by_key in comparisons:
        query_ranges = _ranges(by_query.squeeze(-1), queries, size)
        key_ranges = _ranges(by_key.squeeze(-2), keys, size)
        query_low, query_high = (bound.unsqueeze(-1) for bound in query_ranges)
        key_low, key_high = (bound.unsqueeze(-2) for bound in key_ranges)
        for name in ("le", "ge") if relation == "eq" else (relation,):
            holds = getattr(torch, name)
            easiest = holds(key_low, query_high)
            hardest = holds(key_high, query_low)
            if name in ("ge", "gt"):
                easiest, hardest = hardest, easiest
            possible = possible & easiest
            certain = certain & hardest
    # A `Cell` is 1 if any score may be seen, and 2 if all surely are.
    return (possible.any((0, 1)).int() + certain.all((0, 1))).tolist()


def unread_grid(queries: int, keys: int, size: int) -> Grid:
    """Returns the grid for comparisons that the host has not read: each square needs a mask."""
    return [[Cell.MIXED] * len(range(0, keys, size))] * len(range(0, queries, size))


def _ranges(numbers: Tensor, length: int, size: int) -> tuple[Tensor, Tensor]:
    """Returns the least and the greatest of each `size` numbers along the last dim."""
    # Repeating the last number fills up the last part, and spreads a dim that broadcasts.
    padded_length = length + -length % size
    index = torch.arange(padded_length, device=numbers.device).clamp_(max=numbers.shape[-1] - 1)
    parts = numbers[..., index].unflatten(-1, (-1, size))
    return parts.amin(-1), parts.amax(-1)


def _in_band(band: Band, queries: range, keys: range) -> Cell:
    """Returns how much of a square is seen, given that the band shows some of it."""
    is_cut = band.between(queries.start, keys.start).within(len(queries), len(keys)).is_bounded
    return Cell.MIXED if is_cut else Cell.SEEN


def _in_grid(grid: Grid | None, queries: range, keys: range, size: int) -> int:
    return Cell.SEEN if grid is None else grid[queries.start // size][keys.start // size]


def _cut(indices: range, size: int) -> list[range]:
    """Cuts a range at the multiples of `size`."""
    starts = range(indices.start - indices.start % size, indices.stop, size)
    return [range(max(start, indices.start), min(start + size, indices.stop)) for start in starts]
