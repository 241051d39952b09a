"""Finds the examples that begin alike, and which of them computes each shared row.

The table of *prefixes* has one number in two rows of a column if the examples are equal up to
there. The numbers are places in an order in which examples with a common prefix are neighbours.
"""

from typing import NamedTuple

import numpy as np

from shardir.backend.rows.sets import Array, Rows, Shape, Table

_LEAST_SHARED = 4
"""A shorter prefix, such as a start token, saves less than one more launch of attention costs."""


def prefixes(shape: Shape, needed: Rows, alone: Rows, *inputs: Array, is_causal: bool) -> Table:
    """Returns the table for the examples that are not `alone`, and share enough `needed` rows."""
    examples, length = shape
    keys = np.concatenate([_as_numbers(values, shape) for values in inputs], 2)
    if _all_begin_differently(keys):
        return np.broadcast_to(np.arange(examples)[:, None], shape)
    order = _sorted(keys)
    keys = keys[order]
    is_common = np.logical_and.accumulate((keys[1:] == keys[:-1]).all(2), 1)
    is_common &= ~(alone[order[1:]] | alone[order[:-1]])
    if not is_causal:
        is_common &= is_common[:, -1:]
    saved = (is_common & needed[order[1:]]).sum(1, keepdims=True)
    table = np.empty(shape, np.int64)
    table[order] = _first_of_each_run(is_common & (saved >= min(_LEAST_SHARED, length)))
    return table


class Owners(NamedTuple):
    """The examples in the order of their parts, and the one that computes each row for the rest."""

    order: Table
    places: Table
    """For each row, in that order, the place of the first example in its part that has it too."""


def owners_of(table: Table, part: Table) -> Owners:
    order = np.lexsort((table[:, -1], part[:, 0]))
    table = table[order]
    part = part[order]
    return Owners(order, _first_of_each_run((table[1:] == table[:-1]) & (part[1:] == part[:-1])))


def _first_of_each_run(is_as_before: Rows) -> Table:
    """Returns the first example of each row's run. The argument lacks the very first example."""
    places = np.arange(len(is_as_before) + 1)[:, None]
    starts = np.where(is_as_before, 0, places[1:])
    return np.maximum.accumulate(np.pad(starts, ((1, 0), (0, 0))), 0)


def _as_numbers(values: Array, shape: Shape) -> Table:
    """Returns `[examples, length, features]` integers that are equal where the values are."""
    values = values.reshape(*values.shape[:2], -1)
    if values.dtype.kind in "fc":
        values = np.ascontiguousarray(values).view(np.int32)
    return np.broadcast_to(values, (*shape, values.shape[2])).astype(np.int64)


def _all_begin_differently(keys: Table) -> bool:
    return len({first.tobytes() for first in keys[:, :_LEAST_SHARED]}) == len(keys)


def _sorted(keys: Table) -> Table:
    """Returns an order in which examples with a common prefix are neighbours."""
    texts = [example.tobytes() for example in keys]
    return np.array(sorted(range(len(texts)), key=texts.__getitem__))
