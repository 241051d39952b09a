"""The ops that give each row a slot, and the indices and masks that follow from the slots.

A part with too few rows ends in fillers. Nothing reads their results, but a NaN in one would spread
through a product with its gradient of zero. So a filler must look like real data: it copies its
part's first row, which a source writes as `-2 - row`, and in attention it sees some key.
"""

from typing import NamedTuple

import numpy as np

from shardir.backend.rows.prefixes import owners_of
from shardir.backend.rows.sets import Array, Rows, Shape, Table
from shardir.dialects.row_plan import NO_ROW

_HIDDEN_KEY = -1
_FILLERS = -2
"""The numbers of two trees that are no example's: no query is in the first."""


class Packed(NamedTuple):
    source: Table
    slots: Table
    sizes: Table
    """How many slots each part needs, if it need not have as many as the others."""


def pack(
    parts: int,
    rows: Rows,
    part: Table,
    prefixes: Table | None = None,
    *,
    multiple_of: int,
    least: int,
) -> Packed:
    length = rows.shape[1]
    numbers = np.arange(rows.size).reshape(rows.shape)
    if prefixes is None:
        held = numbers[rows]
        in_part = np.broadcast_to(part, rows.shape)[rows]
        by_part = np.argsort(in_part, kind="stable")
        source, slot_of_held, sizes = _dealt(
            held[by_part], in_part[by_part], parts, multiple_of, least
        )
        slots = np.full(rows.size, NO_ROW)
        slots[held[by_part]] = slot_of_held
        return Packed(source, slots.reshape(rows.shape), sizes)

    order, places = owners_of(prefixes, part)
    classes = np.empty(rows.shape, np.int64)
    classes[order] = places * length + np.arange(length)
    members = np.full(rows.size, NO_ROW)
    members[classes[rows]] = numbers[rows]  # any one that is in the set will do
    present = np.flatnonzero(members != NO_ROW)
    held = members[present]
    source, slot_of_held, sizes = _dealt(held, part[held // length, 0], parts, multiple_of, least)
    slots = np.full(rows.size, NO_ROW)
    slots[present] = slot_of_held
    return Packed(source, slots[classes], sizes)


def _dealt(
    held: Table, part: Table, parts: int, multiple_of: int, least: int
) -> tuple[Table, Table, Table]:
    """Returns the source for rows that are sorted by part, their slots, and the parts' sizes."""
    counts = np.bincount(part, minlength=parts)
    sizes = np.maximum(-(-counts // multiple_of) * multiple_of, least)
    starts = counts.cumsum() - counts
    fillers = np.full(parts, NO_ROW)
    fillers[counts > 0] = _copy_of(held[starts[counts > 0]])
    source = np.repeat(fillers[:, None], sizes.max(), 1)
    slots = np.arange(len(held)) - starts[part]
    source[part, slots] = held
    return source, slots, sizes


def grid(
    shape: Shape, slots: Table | None = None, *, by_example: bool, start: int, size: int
) -> Table:
    """Returns each row's index in a tensor of `size` positions for each example, or each slot."""
    if slots is None:
        slots = np.arange(shape[0])[:, None] * by_example
    table = np.full(shape, NO_ROW)
    table[:, start : start + size] = np.where(
        slots == NO_ROW, NO_ROW, slots * size + np.arange(size)
    )
    return table


def spread(shape: Shape, source: Table, *, length: int, start: int, size: int) -> Table:
    """Returns the source of the rows, given that of their examples."""
    examples = source[:, :, None]
    rows = _rows_of(examples) * length + np.arange(start, start + size)
    spread = np.where(examples >= 0, rows, np.where(examples == NO_ROW, NO_ROW, _copy_of(rows)))
    return spread.reshape(shape)


def lookup(
    shape: Shape, table: Table, source: Table, *, length: int, keeps_fillers: bool
) -> tuple[Table, Rows]:
    """Returns each slot's entry of a table as a valid index, and where it had none."""
    found = np.where(source == NO_ROW, 0, _entries(table, source, length))
    is_absent = found == NO_ROW if keeps_fillers else (found == NO_ROW) | (source < 0)
    return np.maximum(found, 0), is_absent


def values(shape: Shape, table: Array, source: Table, *, length: int, is_self: bool) -> Table:
    """Returns each slot's entry of a table, for a comparison in attention.

    In self-attention the fillers are an example of their own, whose numbers rise if the table's do.
    """
    found = _entries(table, source, length).astype(np.int64)
    if not is_self:
        return found
    rises = table.shape[1] > 1 and np.mean(table[:, 1:] > table[:, :-1]) > 0.5
    return np.where(source >= 0, found, np.arange(source.shape[1]) * rises)


def trees(
    shape: Shape, queries: Table, keys: Table, visible: Rows, *, query_length: int, is_self: bool
) -> tuple[Table, Table]:
    """Returns numbers by query and by key that are equal where a key is visible in its example."""
    # The keys of a cross attention may have no fillers, so there a filler sees those of its row.
    is_real = queries >= 0 if is_self else queries != NO_ROW
    by_query = np.where(is_real, _rows_of(queries) // query_length, _FILLERS)
    return by_query, _by_key(keys, visible, keys // visible.shape[1])


def branches(
    shape: Shape, source: Table, part: Table, prefixes: Table, visible: Rows
) -> tuple[Table, Table, Table, Table]:
    """Returns what `trees` does for shared rows, and then two more numbers by query and by key.

    Those are the place of the first example that has a query, and of the last that has a key.
    """
    order, first = owners_of(prefixes, part)
    examples, length = first.shape
    is_last = np.ones(first.shape, bool)
    is_last[:-1] = first[1:] != first[:-1]
    places = np.where(is_last, np.arange(examples)[:, None], examples)
    last = np.minimum.accumulate(places[::-1], 0)[::-1]
    example, position = np.divmod(_rows_of(source), length)
    place = np.argsort(order)[example]
    tree = first[place, 0]
    by_query = np.where(source >= 0, tree, _FILLERS)
    return by_query, _by_key(source, visible, tree), first[place, position], last[place, position]


def _by_key(source: Table, visible: Rows, tree: Table) -> Table:
    seen = np.where(visible.ravel()[_rows_of(source)], tree, _HIDDEN_KEY)
    return np.where(source >= 0, seen, _FILLERS)


def _entries(table: Array, source: Table, length: int) -> Array:
    """Returns the entry of each slot's row. The table may be broadcast along either dim."""
    example, position = np.divmod(_rows_of(source), length)
    return table[example if len(table) > 1 else 0, position if table.shape[1] > 1 else 0 * position]


def _copy_of(rows: Table) -> Table:
    return -2 - rows


def _rows_of(source: Table) -> Table:
    """Returns the row that each slot holds or copies, and row 0 for one that does neither."""
    return np.where(source >= 0, source, np.maximum(-2 - source, 0))
