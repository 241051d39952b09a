"""Describes what masks leave visible, as rectangles of scores that each keep a band of diagonals.

Padding, packed documents and shared prefixes are comparisons of a number by key with a number by
query. Between a stretch of queries and one of keys (see `stretches.py`), a comparison is all true,
all false, or a band.

Neighbours with the same keys then merge. So a prompt's keys are in one rectangle, with the queries
of the prompt and of all its answers.

All this runs on the host.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardir.backend.kernels.attention.stretches import Integers, Pairs, pairs_of
from shardir.dialects.aten.attention_masks import Band, Comparison

_BANDS = {"le": Band(None, 0), "lt": Band(None, -1), "ge": Band(0, None), "gt": Band(1, None)}
"""Where a key's position has that relation to a query's."""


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

    def diagonals(self, band: Band) -> tuple[int, int]:
        """Returns the lowest and the highest of the rectangle's diagonals that are in `band`."""
        _, queries, keys, _ = self
        lowest, highest = band
        first = keys.start - queries.stop + 1
        last = keys.stop - 1 - queries.start
        return (
            first if lowest is None or lowest < first else lowest,
            last if highest is None or highest > last else highest,
        )


def rectangles_of(
    size: ScoresSize, band: Band, comparisons: Sequence[Comparison[Tensor]]
) -> list[Rectangle] | None:
    """Returns rectangles that hold each visible score once, in the order of their keys.

    Returns None if the masks differ by head, or are too irregular.
    """
    if not comparisons:
        return whole_rows(size, band)
    by_query = _by_position([each.by_query for each in comparisons], size.rows, size.queries)
    by_key = _by_position([each.by_key for each in comparisons], size.rows, size.keys)
    if by_query is None or by_key is None:
        return None
    relations = [each.relation for each in comparisons]
    pairs = pairs_of(by_query, by_key, relations, band)
    return None if pairs is None else _merged(_rectangles(pairs, relations, band))


def whole_rows(size: ScoresSize, band: Band) -> list[Rectangle]:
    """Returns one rectangle for each row of the batch, with all its scores under `band`."""
    return [Rectangle(row, range(size.queries), range(size.keys), band) for row in range(size.rows)]


def trimmed(rectangles: Iterable[Rectangle]) -> Iterator[Rectangle]:
    """Yields the rectangles without the queries that see no key, and the keys that no query sees.

    In each, the first query then sees the first key, and the last query the last key.
    """
    for rectangle in rectangles:
        row, queries, keys, band = rectangle
        if not queries or not keys:
            continue
        lowest, highest = rectangle.diagonals(band)
        first = keys.start - queries.start
        last = keys.stop - queries.stop
        if lowest <= first <= highest and lowest <= last <= highest:
            yield rectangle
        elif lowest <= highest:
            seeing = overlap(queries, range(keys.start - highest, keys.stop - lowest))
            seen = overlap(keys, range(queries.start + lowest, queries.stop + highest))
            yield Rectangle(row, seeing, seen, band)


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _by_position(sides: list[Tensor], rows: int, length: int) -> Integers | None:
    """Stacks one side of all comparisons as `[comparisons, rows, length]`. None if heads differ."""
    stacked = np.empty((len(sides), rows, length), dtype=np.int64)
    for at, side in enumerate(sides):
        batch, heads, *_ = (1,) * (4 - side.dim()) + side.shape
        numbers = np.from_dlpack(side).reshape(batch, heads, -1)
        if heads > 1 and (numbers != numbers[:, :1]).any():
            return None
        stacked[at] = numbers[:, 0]
    return stacked


def _rectangles(pairs: Pairs, relations: Sequence[str], band: Band) -> Iterator[Rectangle]:
    """Returns the rectangle of each pair of stretches."""
    queries = _ranges(pairs.queries.starts, pairs.queries.stops)
    keys = _ranges(pairs.keys.starts, pairs.keys.stops)
    return map(
        Rectangle,
        pairs.keys.rows[pairs.key_indices].tolist(),
        [queries[at] for at in pairs.query_indices.tolist()],
        [keys[at] for at in pairs.key_indices.tolist()],
        _bands(pairs, relations, band),
    )


def _ranges(starts: Integers, stops: Integers) -> list[range]:
    return list(map(range, starts.tolist(), stops.tolist()))


def _bands(pairs: Pairs, relations: Sequence[str], band: Band) -> list[Band]:
    """Returns for each pair `band`, narrowed by each comparison that has a slope."""
    slopes, queries, keys, query_indices, key_indices = pairs
    count = len(key_indices)
    if not any(slopes):
        return [band] * count
    lowests, highests = ([] if bound is None else [np.full(count, bound)] for bound in band)
    for at, slope in enumerate(slopes):
        if not slope:
            continue
        # The numbers that the two stretches would have at position 0.
        by_query = (queries.first[at] - slope * queries.starts)[query_indices]
        by_key = (keys.first[at] - slope * keys.starts)[key_indices]
        lowest, highest = _BANDS[relations[at]]
        if lowest is not None:
            lowests.append(-((by_key - by_query - lowest) // slope))
        if highest is not None:
            highests.append((by_query - by_key + highest) // slope)
    lowest = np.max(lowests, 0).tolist() if lowests else [None] * count
    highest = np.min(highests, 0).tolist() if highests else [None] * count
    return list(map(Band, lowest, highest))


def _merged(rectangles: Iterable[Rectangle]) -> list[Rectangle]:
    """Joins each rectangle to the last, if it has the same keys and the next queries."""
    merged: list[Rectangle] = []
    for rectangle in rectangles:
        row, queries, keys, _ = rectangle
        if merged:
            last = merged[-1]
            is_next = last.queries.stop == queries.start and last.keys == keys and last.row == row
            if is_next and (band := _common_band(last, rectangle)) is not None:
                merged[-1] = Rectangle(row, range(last.queries.start, queries.stop), keys, band)
                continue
        merged.append(rectangle)
    return merged


def _common_band(one: Rectangle, other: Rectangle) -> Band | None:
    """Returns a band that shows in both rectangles what their own do, or None."""
    if one.band == other.band or other.diagonals(one.band) == other.diagonals(other.band):
        return one.band
    return other.band if one.diagonals(other.band) == one.diagonals(one.band) else None
