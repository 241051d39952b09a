"""Arranges rectangles of scores into slices, each of which is one call of the CPU's flash kernel.

Three traits of that kernel shape the slices:

- A call has a fixed cost, so small neighbours share one, under a mask.
- It skips hidden scores only in blocks of 512 keys, so a band is cut into strips of queries.
- Keys beyond a multiple of the vector's width take several times as long as the others. So a slice
  takes in a few more keys, and hides them.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from shardir.backend.kernels.attention.rectangles import Rectangle, ScoresSize, overlap, trimmed

_LANES = 16
"""The floats in the widest vector."""
_CALL_PRODUCTS = 1 << 19
"""The fixed cost of a call and its copies, as scores times heads times the size of a head."""
_RECTANGLES_IN_A_CALL = 16
"""Arranging this many rectangles takes as long as a call, given that the layers share the work."""
_CALLS_IN_A_TILE = 4
"""The fixed cost of a tile of `tiled.py`."""
_STRIP = 192
"""The fewest queries for which the kernel uses its larger, faster blocks."""
_SHORT_STRIP = 96
"""The queries in a strip where `_STRIP` would waste too much."""
_FEW_KEYS = 512
"""Queries that see fewer keys than this get short strips."""
_MAX_MASKED_KEYS = 1024
"""Wider strips are cut, so that the masks take memory in proportion to the sequence's length."""


class Slice(NamedTuple):
    """The queries and keys of one call, and the rectangles that it shows among them.

    Each of its queries sees some key.
    """

    row: int
    queries: range
    keys: range
    shown: list[Rectangle]


def call_cost(width: int, threads: int) -> int:
    """Returns the fixed cost of a call in scores, if a query has `width` numbers over all heads."""
    return _CALL_PRODUCTS * threads // width


def slices_of(rectangles: list[Rectangle], size: ScoresSize, cost: int) -> list[Slice]:
    """Returns slices whose results merge into attention over the rectangles.

    `cost` is that of `call_cost`.
    """
    parts = (part for whole in trimmed(rectangles) for part in _strips(whole))
    return [_widened(each, size) for each in _joined(parts, cost)]


def beats_tiles(slices: list[Slice], size: ScoresSize, cost: int, tile: int) -> bool:
    """Whether the slices' fixed costs are less than what tiles of `tile` a side would waste.

    They are not for many short rows, since a tile takes all rows in one call.
    """
    calls = len(slices) + sum(len(each.shown) for each in slices) / _RECTANGLES_IN_A_CALL
    tiles = -(-size.queries // tile)
    hidden_in_tiles = size.rows * size.queries * min(size.keys, tile) // 2
    return calls * cost <= tiles * _CALLS_IN_A_TILE * cost + hidden_in_tiles


def is_full(rectangle: Rectangle) -> bool:
    """Whether the band hides none of a rectangle."""
    highest = rectangle.band.highest
    last = rectangle.keys.stop - 1 - rectangle.queries.start
    return _shows_first_key(rectangle) and (highest is None or highest >= last)


def is_causal(rectangle: Rectangle) -> bool:
    """Whether a rectangle's n-th query sees just its first n keys, as under `is_causal`."""
    own = rectangle.keys.start - rectangle.queries.start
    return rectangle.band.highest == own and _shows_first_key(rectangle)


def _shows_first_key(rectangle: Rectangle) -> bool:
    """Whether the band's lower bound hides nothing, not even the first key from the last query."""
    lowest = rectangle.band.lowest
    return lowest is None or lowest <= rectangle.keys.start - rectangle.queries.stop + 1


def _strips(rectangle: Rectangle) -> Iterable[Rectangle]:
    """Returns the parts of a rectangle that waste few scores, and need no large mask."""
    row, queries, keys, band = rectangle
    is_wide = len(keys) > _MAX_MASKED_KEYS
    is_short = 2 * len(queries) < 3 * _SHORT_STRIP
    if (is_short and not is_wide) or is_full(rectangle):
        return [rectangle]
    sloped = queries
    if is_causal(rectangle):
        if is_wide or 2 * len(keys) < 3 * _SHORT_STRIP:
            return [rectangle]
        sloped = queries[: len(keys)]  # the others see all the keys, and make one strip
    lowest, highest = rectangle.diagonals(band)
    height = _SHORT_STRIP if min(highest - lowest, len(keys)) < _FEW_KEYS else _STRIP
    count = max((len(sloped) + height // 2) // height, 1)
    bounds = pairwise([*sloped[::height][:count], sloped.stop, queries.stop])
    strips = trimmed(Rectangle(row, range(*each), keys, band) for each in bounds)
    return trimmed(part for strip in strips for part in _without_wide_mask(strip))


def _without_wide_mask(strip: Rectangle) -> list[Rectangle]:
    """Cuts a wide strip into the keys that all its queries see, and those to each side."""
    row, queries, keys, band = strip
    if len(keys) <= _MAX_MASKED_KEYS:
        return [strip]
    lowest, highest = strip.diagonals(band)
    common = overlap(keys, range(queries.stop - 1 + lowest, queries.start + highest + 1))
    parts = range(keys.start, common.start), common, range(common.stop, keys.stop)
    return [Rectangle(row, queries, part, band) for part in parts]


def _joined(rectangles: Iterable[Rectangle], cost: int) -> list[Slice]:
    """Joins neighbours, for as long as the scores that this adds to a slice are under `cost`."""
    slices: list[Slice] = []
    needed = 0  # the scores that the last slice's rectangles would take apart
    for rectangle in rectangles:
        row, queries, keys, _ = rectangle
        own = _scores(queries, keys)
        if slices and (last := slices[-1]).row == row and _touch(last.queries, queries):
            both = Slice(row, _span(last.queries, queries), _span(last.keys, keys), last.shown)
            is_small = max(len(both.queries), len(both.keys)) <= _MAX_MASKED_KEYS
            is_cheap = _scores(both.queries, both.keys) <= needed + own + cost
            if is_small and is_cheap:
                both.shown.append(rectangle)
                slices[-1] = both
                needed += own
                continue
        slices.append(Slice(row, queries, keys, [rectangle]))
        needed = own
    return slices


def _widened(part: Slice, size: ScoresSize) -> Slice:
    """Returns a slice with a multiple of `_LANES` keys, if its row has room for that."""
    row, queries, keys, shown = part
    count = len(keys) + -len(keys) % _LANES
    start = min(keys.start, size.keys - count)
    # With earlier keys, `is_causal` no longer serves, and the slice needs a whole mask.
    is_large = len(queries) * count > _STRIP * _MAX_MASKED_KEYS
    if start < 0 or (start < keys.start and is_large):
        return part
    return Slice(row, queries, range(start, start + count), shown)


def _scores(queries: range, keys: range) -> int:
    return len(queries) * (len(keys) + -len(keys) % _LANES)


def _touch(one: range, other: range) -> bool:
    return one.start <= other.stop and other.start <= one.stop


def _span(one: range, other: range) -> range:
    return range(min(one.start, other.start), max(one.stop, other.stop))
