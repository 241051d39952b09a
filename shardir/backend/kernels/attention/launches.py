"""Arranges rectangles of scores into launches of the variable-length flash kernel.

A launch sees the batch as one long row of queries and one of keys, each cut into segments. The n-th
segment of queries attends to the n-th segment of keys, under a window that all segments share. So
rectangles go to different launches if they overlap in their queries or keys, or need different
windows.

Causal attention over three tokens and two of padding takes two: the tokens see each other causally,
and the padded queries see all three. Padding on the left, documents and a sliding window each take
one. Shared prefixes take one in which each segment sees itself, and one for each level of prefixes.

Under a sliding window, each answer sees another part of its prompt. Such rectangles share a launch
that runs on copies of their keys.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from shardir.backend.kernels.attention.rectangles import Rectangle, ScoresSize, trimmed
from shardir.dialects.aten.attention_masks import Band

_MAX_LAUNCHES = 6
"""Each launch passes over all queries and keys, so beyond this, reading a mask is faster."""
_FEW_LAUNCHES = 3
"""Up to this many, saving a launch is not worth copying keys."""
_MAX_COPIES = 16
"""A launch may copy this many times the batch's keys."""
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
    copied_keys: list[range] | None = None
    """If given, the launch runs on these keys laid end to end, and `key_offsets` counts those."""

    @property
    def longest(self) -> int:
        """The length of the longest segment, of queries or of keys."""
        sides = self.query_offsets, self.key_offsets
        return max(stop - start for offsets in sides for start, stop in pairwise(offsets))


class _Side(NamedTuple):
    """The values of one side of a window that all show the same scores of some rectangles."""

    least: int
    most: float

    @classmethod
    def of(cls, value: int, widest: int) -> "_Side":
        """Returns the values that do what `value` does, if from `widest` on they hide nothing."""
        return cls(value, value) if value < widest else cls(widest, math.inf)

    def meets(self, other: "_Side") -> bool:
        return self.least <= other.most and other.least <= self.most

    def __and__(self, other: "_Side") -> "_Side":
        return _Side(max(self.least, other.least), min(self.most, other.most))

    @property
    def value(self) -> int | None:
        return None if self.most == math.inf else self.least


@dataclass
class _Group:
    """The segments of one launch, in the flattened batch, and the windows that suit them all."""

    left: _Side
    right: _Side
    queries: list[range]
    keys: list[range]

    def takes(self, other: "_Group", may_copy: bool) -> bool:
        """Whether the segments of `other` can follow these."""
        has_room = self.queries[-1].stop <= other.queries[0].start
        has_room = has_room and (may_copy or self.keys[-1].stop <= other.keys[0].start)
        return has_room and self.left.meets(other.left) and self.right.meets(other.right)

    def extend(self, other: "_Group") -> None:
        self.left &= other.left
        self.right &= other.right
        self.queries += other.queries
        self.keys += other.keys


def launches_of(rectangles: list[Rectangle], size: ScoresSize) -> list[Launch] | None:
    """Returns launches whose results merge into attention over the rectangles.

    Returns None if that takes too many.
    """
    visible = list(trimmed(rectangles))
    best = _arranged(visible, size, may_copy=False)
    if best is not None and len(best) == 1:
        return best
    parts = list(trimmed(part for rectangle in visible for part in _cut(rectangle)))
    best = _fewer(best, _arranged(parts, size, may_copy=False))
    if best is None or len(best) > _FEW_LAUNCHES:
        best = _fewer(best, _arranged(parts, size, may_copy=True))
    return best


def _fewer(one: list[Launch] | None, other: list[Launch] | None) -> list[Launch] | None:
    return min(filter(None, (one, other)), key=len, default=None)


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


def _arranged(rectangles: list[Rectangle], size: ScoresSize, may_copy: bool) -> list[Launch] | None:
    """Returns launches for trimmed rectangles, or None if they would pass a limit."""
    groups = _grouped(rectangles, size, may_copy)
    if groups is None:
        return None
    if any(sum(map(len, each.keys)) > _MAX_COPIES * size.rows * size.keys for each in groups):
        return None
    nothing = _Group(_Side(0, math.inf), _Side(0, math.inf), [], [])
    launches = [_launch(group, size) for group in groups or [nothing]]
    fits = all(len(launch.query_offsets) <= _MAX_SEGMENTS for launch in launches)
    return launches if fits else None


def _grouped(
    rectangles: Iterable[Rectangle], size: ScoresSize, may_copy: bool
) -> list[_Group] | None:
    """Puts each rectangle in the first group that takes it. None if that makes too many."""
    groups: list[_Group] = []
    # Those on the diagonal go first, so that they all meet in one group.
    for rectangle in sorted(rectangles, key=lambda r: (r.row, r.queries.start, -r.keys.start)):
        alone = _alone(rectangle, size)
        group = next((each for each in groups if each.takes(alone, may_copy)), None)
        if group is not None:
            group.extend(alone)
        elif len(groups) < _MAX_LAUNCHES:
            groups.append(alone)
        else:
            return None
    return groups


def _alone(rectangle: Rectangle, size: ScoresSize) -> _Group:
    """Returns the group of one rectangle."""
    row, queries, keys, band = rectangle
    lowest, highest = rectangle.diagonals(band)
    own = keys.stop - queries.stop  # the diagonal of each query's own key
    return _Group(
        left=_Side.of(own - lowest, len(keys) - 1),
        right=_Side.of(highest - own, len(queries) - 1),
        queries=[_shifted(queries, row * size.queries)],
        keys=[_shifted(keys, row * size.keys)],
    )


def _launch(group: _Group, size: ScoresSize) -> Launch:
    """Returns a group's launch, with empty segments for the queries and keys that it lacks."""
    is_in_order = all(one.stop <= other.start for one, other in pairwise(group.keys))
    window = Window(group.left.value, group.right.value)
    launch = Launch(window, [0], [0], None if is_in_order else group.keys)
    all_keys = group.keys
    end = size.rows * size.keys
    if not is_in_order:
        offsets = [0, *accumulate(map(len, group.keys))]
        all_keys = list(map(range, offsets, offsets[1:]))
        end = offsets[-1]
    for queries, keys in zip(group.queries, all_keys, strict=True):
        _skip_to(launch, queries.start, keys.start, size)
        _append(launch, queries.stop, keys.stop)
    _skip_to(launch, size.rows * size.queries, end, size)
    return launch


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


def _shifted(positions: range, by: int) -> range:
    return range(positions.start + by, positions.stop + by)
