"""The ops that give sets of rows. Each takes the shape of its result first."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Array = NDArray[Any]
Rows = NDArray[np.bool_]
Table = NDArray[np.int64]

UNKNOWN = -1
"""In a table of documents: the queries' numbers differ from the keys', so nothing is known."""


def nonzero(shape: Shape, values: Array, *, zero: int, negated: bool, start: int) -> Rows:
    found = values == zero if negated else values != zero
    if found.ndim > 2:
        found = found.any(tuple(range(2, found.ndim)))
    if found.shape == shape:
        return found
    rows = np.zeros(shape, bool)
    rows[:, start : start + found.shape[1]] = found
    return rows


def picked(shape: Shape, indices: Table, *, start: int, size: int) -> Rows:
    """An index that is out of range is left for the op that uses it to refuse."""
    rows = np.zeros(shape, bool)
    positions = indices.reshape(len(indices), -1) % size + start
    rows[np.arange(shape[0])[:, None], positions] = True
    return rows


def window(shape: Shape, *, start: int, size: int) -> Rows:
    rows = np.zeros(shape, bool)
    rows[:, start : start + size] = True
    return rows


def union(shape: Shape, *sets: Rows) -> Rows:
    return reduce(np.logical_or, sets, np.zeros(shape, bool))


def intersection(shape: Shape, *sets: Rows) -> Rows:
    return reduce(np.logical_and, sets, np.ones(shape, bool))


def any_(shape: Shape, rows: Rows) -> Rows:
    return np.any(rows, 1).reshape(shape)


def documents(shape: Shape, by_query: Array, by_key: Array) -> Table:
    """Returns the position at which each row's document starts.

    An example in which a number comes back after another counts as one document.
    """
    numbers = np.broadcast_to(by_key, shape)
    if (by_query != numbers).any():
        return np.full(shape, UNKNOWN)
    is_start = np.ones(shape, bool)
    is_start[:, 1:] = numbers[:, 1:] != numbers[:, :-1]
    ordered = np.sort(numbers, 1)
    distinct = 1 + (ordered[:, 1:] != ordered[:, :-1]).sum(1)
    is_start[distinct != is_start.sum(1), 1:] = False
    return np.maximum.accumulate(np.where(is_start, np.arange(shape[1]), 0), 1)


def reach(
    shape: Shape,
    queries: Rows,
    visible: Rows,
    starts: Table | None = None,
    *,
    is_self: bool,
    is_causal: bool,
    is_finite: bool,
) -> Rows:
    """Returns the `visible` keys that the queries may see, and in self-attention the queries."""
    if not is_self:
        return visible | ~visible.any(1, keepdims=True) if is_finite else visible
    length = shape[1]
    positions = np.arange(length)
    next_query = np.minimum.accumulate(np.where(queries, positions, length)[:, ::-1], 1)[:, ::-1]
    if starts is None:
        is_seen = (next_query if is_causal else next_query[:, :1]) < length
    else:
        own = np.maximum(starts, 0)
        query = next_query if is_causal else np.take_along_axis(next_query, own, 1)
        is_seen = (query < length) & (np.take_along_axis(own, query % length, 1) == own)
    rows = queries | (is_seen & visible)
    if is_finite:  # a query that may see no key, not even its own, then attends to all
        sees_itself = visible if starts is None else visible & (starts != UNKNOWN)
        rows |= (queries & ~sees_itself).any(1, keepdims=True)
    return rows
