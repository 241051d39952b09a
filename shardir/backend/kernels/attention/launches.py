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
from collections.abc import Iterable
from dataclasses import dataclass, field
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


@dataclass(slots=True)
class _Side:
    """The values of one side of a window that all show the same scores of some rectangles."""

    least: int = 0
    most: float = math.inf

    @property
    def value(self) -> int | None:
        return None if self.most == math.inf else self.least

    def allows(self, value: int, widest: int) -> bool:
        """Whether it suits a rectangle that needs `value`. From `widest` on, none hides a key."""
        return value <= self.most and (value >= widest or value >= self.least)

    def narrow(self, value: int, widest: int) -> None:
        """Keeps only the values that suit such a rectangle."""
        if value < widest:
            self.most = value
        if value > self.least:
            self.least = value


@dataclass(slots=True)
class _Group:
    """The segments of one launch, in the flattened batch, and the windows that suit them all."""

    left: _Side = field(default_factory=_Side)
    right: _Side = field(default_factory=_Side)
    queries: list[range] = field(default_factory=list)
    keys: list[range] = field(default_factory=list)

    def add(self, queries: range, keys: range, left: int, right: int, may_copy: bool) -> bool:
        """Appends a segment, and returns True, if there is room for it and a window suits it."""
        if self.queries and self.queries[-1].stop > queries.start:
            return False
        if self.keys and self.keys[-1].stop > keys.start and not may_copy:
            return False
        widest_left = len(keys) - 1
        widest_right = len(queries) - 1
        if not self.left.allows(left, widest_left) or not self.right.allows(right, widest_right):
            return False
        self.left.narrow(left, widest_left)
        self.right.narrow(right, widest_right)
        self.queries.append(queries)
        self.keys.append(keys)
        return True


def launches_of(rectangles: list[Rectangle], size: ScoresSize) -> list[Launch] | None:
    """Returns launches whose results merge into attention over the rectangles.

    Returns None if that takes too many.
    """
    visible = list(trimmed(rectangles))
    if (whole := _arranged(visible, size, 1)) is not None:
        return whole
    parts = [part for rectangle in visible for part in _cut(rectangle)]
    best = None
    for pieces, may_copy in ((parts, False), (visible, False), (parts, True)):
        most = _MAX_LAUNCHES if best is None else len(best) - 1
        if most >= (_FEW_LAUNCHES if may_copy else 2):
            best = _arranged(pieces, size, most, may_copy) or best
    return best


def _cut(rectangle: Rectangle) -> Iterable[Rectangle]:
    """Returns parts of a rectangle that are likelier to share their windows with those of others.

    Padded queries go on past the keys, each row by another length, and no part's window depends on
    that length.
    """
    row, queries, keys, (lowest, highest) = rectangle
    first_late = queries.start if highest is None else max(queries.start, keys.stop - highest)
    late = range(first_late, queries.stop)  # the queries that see the last key
    if not late:
        return [rectangle]
    first_common = keys.start if lowest is None else max(keys.start, queries.stop - 1 + lowest)
    parts = [
        Rectangle(row, range(queries.start, first_late), keys, rectangle.band),
        Rectangle(row, late, range(keys.start, first_common), Band(lowest, None)),
        Rectangle(row, late, range(first_common, keys.stop), Band()),
    ]
    return trimmed(parts)


def _arranged(
    rectangles: list[Rectangle], size: ScoresSize, most: int, may_copy: bool = False
) -> list[Launch] | None:
    """Returns at most `most` launches for trimmed rectangles, or None if they pass a limit."""
    groups = _grouped(rectangles, size, most, may_copy)
    if groups is None:
        return None
    if any(sum(map(len, each.keys)) > _MAX_COPIES * size.rows * size.keys for each in groups):
        return None
    launches = [_launch(group, size) for group in groups]
    fits = all(len(launch.query_offsets) <= _MAX_SEGMENTS for launch in launches)
    return launches if fits else None


def _grouped(
    rectangles: Iterable[Rectangle], size: ScoresSize, most: int, may_copy: bool
) -> list[_Group] | None:
    """Puts each rectangle in the first group that takes it. None if that makes over `most`."""
    groups = [_Group()]
    # Those on the diagonal go first, so that they all meet in one group.
    for rectangle in sorted(rectangles, key=lambda r: (r.row, r.queries.start, -r.keys.start)):
        row, queries, keys, band = rectangle
        lowest, highest = rectangle.diagonals(band)
        own = keys.stop - queries.stop  # the diagonal of each query's own key
        queries = _shifted(queries, row * size.queries)
        keys = _shifted(keys, row * size.keys)
        for group in groups:
            if group.add(queries, keys, own - lowest, highest - own, may_copy):
                break
        else:
            if len(groups) == most:
                return None
            groups.append(_Group())
            groups[-1].add(queries, keys, own - lowest, highest - own, may_copy)
    return groups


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
