"""Describes what masks leave visible, as rectangles of scores that each keep a band of diagonals.

Padding and packed documents are comparisons of a number by key with a number by query. Along a
stretch of the sequence those numbers are constant, as a document's id is, or rise evenly, as
positions do. Between a stretch of queries and one of keys, a comparison is therefore all true, all
false, or a band.

All this runs on the host.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardir.backend.kernels.attention.kernel import with_rank_4
from shardir.dialects.aten.attention_masks import Band, Comparison

_MAX_PAIRS = 1 << 14
"""Masks with more stretches, or pairs of them, have too little structure to gain from."""

_BANDS = {"le": Band(None, 0), "lt": Band(None, -1), "ge": Band(0, None), "gt": Band(1, None)}
"""Where a key's position has that relation to a query's."""
_NOTHING = Band(1, 0)


class ScoresSize(NamedTuple):
    """The size of one head's scores."""

    rows: int
    queries: int
    keys: int


class Rectangle(NamedTuple):
    """Some queries and keys of a row of the batch. Query `i` sees key `j` if `band` has `j - i`."""

    row: int
    queries: range
    keys: range
    band: Band


class _Stretch(NamedTuple):
    """Positions in one row along which each comparison's number rises by its slope."""

    row: int
    positions: range
    numbers: list[int]
    """For each comparison, the number that it would have at position 0."""


def rectangles_of(
    size: ScoresSize, band: Band, comparisons: Sequence[Comparison[Tensor]]
) -> list[Rectangle] | None:
    """Returns rectangles that hold each visible score once.

    Returns None if the masks differ by head, or are too irregular.
    """
    if not comparisons:
        return whole_rows(size, band)
    by_query = _by_position([each.by_query for each in comparisons], size.rows, size.queries)
    by_key = _by_position([each.by_key for each in comparisons], size.rows, size.keys)
    if by_query is None or by_key is None:
        return None
    relations = [each.relation for each in comparisons]
    slopes = [
        0 if relation == "eq" else _slope(by_key[..., at]) for at, relation in enumerate(relations)
    ]
    pairs = _pairs(_stretches(by_query, slopes), _stretches(by_key, slopes), relations)
    if pairs is None:
        return None
    return [_rectangle(queries, keys, band, relations, slopes) for queries, keys in pairs]


def whole_rows(size: ScoresSize, band: Band) -> list[Rectangle]:
    """Returns one rectangle for each row of the batch, with all its scores under `band`."""
    return [Rectangle(row, range(size.queries), range(size.keys), band) for row in range(size.rows)]


def _by_position(sides: list[Tensor], rows: int, length: int) -> Tensor | None:
    """Stacks one side of all comparisons as `[rows, length, comparisons]`. None if heads differ."""
    sides = [with_rank_4(side).flatten(2) for side in sides]
    if any(side.shape[1] > 1 and (side != side[:, :1]).any() for side in sides):
        return None
    return torch.stack([side[:, 0].long().expand(rows, length) for side in sides], -1)


def _slope(numbers: Tensor) -> int:
    """Returns by how much the numbers usually rise.

    Any answer is right, and a good one gives long stretches.
    """
    rises = numbers.diff()
    rises = rises[rises > 0]
    return int(rises.median()) if len(rises) else 0


def _stretches(numbers: Tensor, slopes: list[int]) -> list[_Stretch] | None:
    """Cuts each row wherever a number leaves its slope. Returns None if that is too often."""
    rows, length, _ = numbers.shape
    levels = numbers - torch.arange(length, device="cpu").unsqueeze(1) * numbers.new_tensor(slopes)
    is_start = levels.new_ones(rows, length, dtype=torch.bool)
    is_start[:, 1:] = (levels[:, 1:] != levels[:, :-1]).any(-1)
    starts = is_start.nonzero()
    if len(starts) > _MAX_PAIRS:
        return None
    # A stretch stops where the next starts, and if that is at 0, at the end of its row.
    stops = [start or length for start in starts[:, 1].roll(-1).tolist()]
    found = zip(starts.tolist(), stops, levels[is_start].tolist(), strict=True)
    return [_Stretch(row, range(start, stop), own) for (row, start), stop, own in found]


def _pairs(
    queries: list[_Stretch] | None, keys: list[_Stretch] | None, relations: list[str]
) -> list[tuple[_Stretch, _Stretch]] | None:
    """Returns the pairs of a stretch of queries and one of keys that share a row and pass each
    `eq`.
    """

    def group_of(stretch: _Stretch) -> tuple[int, ...]:
        compared = zip(stretch.numbers, relations, strict=True)
        return stretch.row, *(number for number, relation in compared if relation == "eq")

    if queries is None or keys is None:
        return None
    groups = defaultdict[tuple[int, ...], list[_Stretch]](list)
    for stretch in keys:
        groups[group_of(stretch)].append(stretch)
    matches = [(stretch, groups[group_of(stretch)]) for stretch in queries]
    if sum(len(group) for _, group in matches) > _MAX_PAIRS:
        return None
    return [(stretch, other) for stretch, group in matches for other in group]


def _rectangle(
    queries: _Stretch, keys: _Stretch, band: Band, relations: list[str], slopes: list[int]
) -> Rectangle:
    """Returns the rectangle between two stretches, with `band` narrowed by each comparison."""
    comparisons = zip(relations, slopes, queries.numbers, keys.numbers, strict=True)
    for relation, slope, by_query, by_key in comparisons:
        if slope:
            band &= _BANDS[relation].between(by_query, by_key, slope)
        elif not getattr(operator, relation)(by_key, by_query):
            band &= _NOTHING
    return Rectangle(queries.row, queries.positions, keys.positions, band)
