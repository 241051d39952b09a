"""Arranges rectangles of scores into launches of the variable-length flash kernel.

A launch sees the batch as one long row of queries and one of keys, each cut into segments. The n-th
segment of queries attends to the n-th segment of keys, under a window that all segments share. So
rectangles go to different launches if they overlap in their queries or keys, or need different
windows.

Causal attention over three tokens and two of padding takes two: the tokens see each other causally,
and the padded queries see all three. Padding on the left, documents and a sliding window each take
one.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from shardir.backend.kernels.attention.rectangles import Rectangle, ScoresSize
from shardir.dialects.aten.attention_masks import Band

_MAX_LAUNCHES = 6
"""Each launch passes over all queries and keys, so beyond this, reading a mask is faster."""
_MAX_SEGMENTS = 4096
"""The backward's workspace has 128 rows of queries for each segment, however short it is."""


class Window(NamedTuple):
    """How many keys a query sees to each side of its own key. None means all.

    The kernel aligns a segment at its end, so the last query's own key is the last key.
    """

    left: int | None
    right: int | None


class Launch(NamedTuple):
    """One call of the kernel, with offsets into the flattened batch."""

    window: Window
    query_offsets: list[int]
    key_offsets: list[int]
    """Where each segment starts, and where the last one ends."""

    @property
    def longest(self) -> int:
        """The length of the longest segment, of queries or of keys."""
        sides = self.query_offsets, self.key_offsets
        return max(stop - start for offsets in sides for start, stop in pairwise(offsets))


def launches_of(rectangles: list[Rectangle], size: ScoresSize) -> list[Launch] | None:
    """Returns launches whose results merge into attention over the rectangles.

    Returns None if that takes too many.
    """
    visible = list(_trimmed(rectangles))
    best = _grouped(visible, size)
    if best is None or len(best) > 1:
        parts = (part for rectangle in visible for part in _cut(rectangle))
        cut = _grouped(_trimmed(parts), size)
        best = min(filter(None, (best, cut)), key=len, default=None)
    return best


def _trimmed(rectangles: Iterable[Rectangle]) -> Iterator[Rectangle]:
    """Yields the rectangles without the queries that see no key, and the keys that no query sees.

    In each, the last query then sees the last key.
    """
    for row, queries, keys, band in rectangles:
        lowest, highest = band
        hides_all = lowest is not None and highest is not None and lowest > highest
        if hides_all or not queries or not keys:
            continue
        mirrored = Band(None if highest is None else -highest, None if lowest is None else -lowest)
        seeing = _overlap(queries, mirrored.keys_of(keys, queries.stop))
        seen = _overlap(keys, band.keys_of(queries, keys.stop))
        if seeing and seen:
            yield Rectangle(row, seeing, seen, band)


def _cut(rectangle: Rectangle) -> Iterator[Rectangle]:
    """Yields parts of a rectangle that are likelier to share their windows with those of others.

    Padded queries go on past the keys, each row by another length, and no part's window depends on
    that length.
    """
    row, queries, keys, (lowest, highest) = rectangle
    first_late = queries.start if highest is None else max(queries.start, keys.stop - highest)
    late = range(first_late, queries.stop)  # the queries that see the last key
    first_common = keys.start if lowest is None else max(keys.start, queries.stop - 1 + lowest)
    yield rectangle._replace(queries=range(queries.start, min(first_late, queries.stop)))
    yield Rectangle(row, late, range(keys.start, first_common), Band(lowest, None))
    yield Rectangle(row, late, range(first_common, keys.stop), Band())


def _grouped(rectangles: Iterable[Rectangle], size: ScoresSize) -> list[Launch] | None:
    """Puts each rectangle in the first launch that has its window and room for it.

    Returns None if that takes too many launches or segments.
    """
    launches: list[Launch] = []
    for rectangle in rectangles:
        window = _window(rectangle)
        queries = _shifted(rectangle.queries, rectangle.row * size.queries)
        keys = _shifted(rectangle.keys, rectangle.row * size.keys)
        alike = (each for each in launches if each.window == window)
        launch = next((each for each in alike if _has_room(each, queries, keys)), None)
        if launch is None:
            launch = Launch(window, [0], [0])
            launches.append(launch)
        _skip_to(launch, queries.start, keys.start, size)
        _append(launch, queries.stop, keys.stop)
        if len(launches) > _MAX_LAUNCHES or len(launch.query_offsets) > _MAX_SEGMENTS:
            return None
    launches = launches or [Launch(Window(None, None), [0], [0])]
    for launch in launches:
        _skip_to(launch, size.rows * size.queries, size.rows * size.keys, size)
    fits = all(len(launch.query_offsets) <= _MAX_SEGMENTS for launch in launches)
    return launches if fits else None


def _window(rectangle: Rectangle) -> Window:
    lowest, highest = rectangle.band
    own = rectangle.keys.stop - rectangle.queries.stop  # the diagonal of each query's own key
    left = None if lowest is None else own - lowest
    right = None if highest is None else highest - own
    return Window(left, right)


def _has_room(launch: Launch, queries: range, keys: range) -> bool:
    return launch.query_offsets[-1] <= queries.start and launch.key_offsets[-1] <= keys.start


def _skip_to(launch: Launch, query: int, key: int, size: ScoresSize) -> None:
    """Fills a launch up to a query and a key, with segments for which the kernel writes zeros.

    Those have queries without keys, or keys without queries. None is longer than a row, since the
    longest segment sets the size of the kernel's grid.
    """
    while (at := launch.query_offsets[-1]) < query:
        _append(launch, min(query, at + size.queries), launch.key_offsets[-1])
    while (at := launch.key_offsets[-1]) < key:
        _append(launch, query, min(key, at + size.keys))


def _append(launch: Launch, query_stop: int, key_stop: int) -> None:
    launch.query_offsets.append(query_stop)
    launch.key_offsets.append(key_stop)


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _shifted(positions: range, by: int) -> range:
    return range(positions.start + by, positions.stop + by)
