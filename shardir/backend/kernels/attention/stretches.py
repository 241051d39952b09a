"""Cuts queries and keys into stretches, and finds the pairs of them that may hold a visible score.

Along a stretch, the numbers that each comparison reads are constant, as a document's id is, or rise
evenly, as positions do. This runs at every step, in numpy, which is quicker than torch on small
arrays.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardir.dialects.aten.attention_masks import Band

Integers = NDArray[np.int64]

_MAX_PAIRS = 1 << 14
"""Masks with more stretches, or pairs of them, have too little structure to gain from."""
_MAX_TRIES = 4
"""How many choices of slopes are compared."""
_SLOPE_PENALTY = 4
"""A slope must give this many times fewer pairs, since rectangles without one merge better."""
_KEYS_AT_ONCE = 64
"""How many stretches of keys are paired in one go, with only the queries that may suit them."""


class Stretches(NamedTuple):
    """Stretches of queries or of keys. Each array has them along its last dim."""

    rows: Integers
    starts: Integers
    stops: Integers
    first: Integers
    last: Integers
    """For each comparison, its numbers at the two ends of the stretch."""


class Pairs(NamedTuple):
    """Pairs of a stretch of queries and one of keys, in the order of the keys, then the queries."""

    slopes: Sequence[int]
    """By how much each comparison's numbers rise from one position to the next."""
    queries: Stretches
    keys: Stretches
    query_indices: Integers
    key_indices: Integers


def pairs_of(
    by_query: Integers, by_key: Integers, relations: Sequence[str], band: Band
) -> Pairs | None:
    """Returns the pairs in which the band and each comparison, taken alone, show some score.

    The numbers are `[comparisons, rows, length]`. Returns None if there are too many pairs.
    """
    choices = [
        [0] if relation == "eq" else _likely_slopes(numbers)
        for relation, numbers in zip(relations, by_key, strict=True)
    ]
    best = None
    best_cost = 0
    for slopes in islice(product(*choices), _MAX_TRIES):
        penalty = _SLOPE_PENALTY ** sum(map(bool, slopes))
        limit = _MAX_PAIRS if best is None else min(best_cost // penalty, _MAX_PAIRS)
        pairs = _pairs(by_query, by_key, relations, band, slopes, limit)
        if pairs is not None:
            best = pairs
            best_cost = len(pairs.key_indices) * penalty
    return best


def _likely_slopes(numbers: Integers) -> list[int]:
    """Returns the slopes that may give long stretches, the likeliest first. Any slope is right.

    Ids rise in single steps, and positions in runs. There are two answers where numbers do both:
    ids of segments of one token, or positions that stand still in the padding.
    """
    rises = numbers[:, 1:] - numbers[:, :-1]
    later = rises[:, 1:]
    in_runs = later[(later > 0) & (later == rises[:, :-1])]
    flat = rises.size - np.count_nonzero(rises)
    if not len(in_runs):
        in_runs = rises[rises > 0]
        if len(in_runs) <= flat:
            return [0]
    slope = int(np.sort(in_runs)[len(in_runs) // 2])
    if not flat:
        return [slope]
    return [slope, 0] if len(in_runs) > flat else [0, slope]


def _pairs(
    by_query: Integers,
    by_key: Integers,
    relations: Sequence[str],
    band: Band,
    slopes: Sequence[int],
    limit: int,
) -> Pairs | None:
    """Returns the pairs for one choice of slopes, or None if they or the stretches pass `limit`."""
    queries = _stretches(by_query, slopes, limit)
    keys = _stretches(by_key, slopes, limit)
    if queries is None or keys is None:
        return None
    lows, highs = map(np.array, zip(*_conditions(queries, keys, relations, band), strict=True))
    query_indices: list[Integers] = []
    key_indices: list[Integers] = []
    for start in range(0, len(keys.rows), _KEYS_AT_ONCE):
        some = lows[:, start : start + _KEYS_AT_ONCE]
        (near,) = (some.min(1, keepdims=True) <= highs).all(0).nonzero()
        key, query = (some[:, :, None] <= highs.take(near, 1)[:, None]).all(0).nonzero()
        query_indices.append(near[query])
        key_indices.append(key + start)
        limit -= len(key)
        if limit < 0:
            return None
    return Pairs(slopes, queries, keys, np.concatenate(query_indices), np.concatenate(key_indices))


def _stretches(numbers: Integers, slopes: Sequence[int], limit: int) -> Stretches | None:
    """Cuts each row wherever a number leaves its slope. Returns None if that is too often."""
    count, rows, length = numbers.shape
    flat = numbers.reshape(count, -1)
    is_bound = np.empty(rows * length + 1, dtype=bool)
    (flat[:, 1:] - flat[:, :-1] != np.array(slopes)[:, None]).any(0, out=is_bound[1:-1])
    is_bound[::length] = True
    (bounds,) = is_bound.nonzero()
    if len(bounds) - 1 > limit:
        return None
    row, starts = np.divmod(bounds[:-1], length)
    stops = bounds[1:] - row * length
    return Stretches(row, starts, stops, flat.take(bounds[:-1], 1), flat.take(bounds[1:] - 1, 1))


def _conditions(
    queries: Stretches, keys: Stretches, relations: Sequence[str], band: Band
) -> Iterator[tuple[Integers, Integers]]:
    """Yields what a pair must meet, each as `low <= high`: lows by key, and highs by query.

    `~` reverses the order of integers, and cannot overflow.
    """
    yield keys.rows, queries.rows
    yield ~keys.rows, ~queries.rows
    if band.highest is not None:
        yield keys.starts, queries.stops + (band.highest - 1)
    if band.lowest is not None:
        yield ~keys.stops, ~(queries.starts + (band.lowest + 1))
    for at, relation in enumerate(relations):
        if relation in ("eq", "le", "lt"):
            yield keys.first[at] + (relation == "lt"), queries.last[at]
        if relation in ("eq", "ge", "gt"):
            yield ~keys.last[at] + (relation == "gt"), ~queries.first[at]
