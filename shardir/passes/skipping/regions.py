"""Regions: parts of a tensor, or of an op's work, told by a set of rows for each of its positions.

Most tensors have one stretch of positions, and their region is one set. Attention's scores have
two, and a link between them can say that only the keys that each query sees count.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from functools import reduce
from operator import and_
from typing import Any, NamedTuple

from shardir.passes.skipping.lines import Stretch
from shardir.passes.skipping.op_axes import OpAxes
from shardir.passes.skipping.row_sets import EVERYTHING, NOTHING, Pattern, RowSet


class Link(NamedTuple):
    """Narrows a region to the pairs of a query and a key that `pattern` allows.

    `queries` and `keys` are two of its axes.
    """

    queries: Any
    keys: Any
    pattern: Pattern


class Region(NamedTuple):
    """The elements whose row, along each axis, is in that axis's set.

    A tensor's axes are its stretches of positions, and an op's the numbers of its lines. An axis
    that is not listed has all positions of the examples that the others have. The key None stands
    for no axis at all.
    """

    sets: Mapping[Hashable, RowSet]
    link: Link | None = None

    @staticmethod
    def of_examples(examples: RowSet) -> Region:
        return Region({None: examples})

    @property
    def examples(self) -> RowSet:
        """All rows of the examples that have a part in the region."""
        return reduce(and_, (rows.whole_examples() for rows in self.sets.values()))

    def along(self, axis: Hashable) -> RowSet:
        """Returns the rows of one axis at which the region has some element."""
        rows = self._listed(axis)
        if self.link and self.link.keys == axis:
            return self._listed(self.link.queries).reach(self.link.pattern) & rows
        return rows

    def __and__(self, other: Region) -> Region:
        if other is WHOLE or self is WHOLE:
            return self if other is WHOLE else other
        sets = {axis: self._listed(axis) & other._listed(axis) for axis in _axes(self, other)}
        return Region(sets, self.link or other.link)

    def __or__(self, other: Region) -> Region:
        """Returns a region that contains both. With several axes, it may have more."""
        if self is WHOLE or other is WHOLE:
            return WHOLE
        if NOTHING in other.sets.values() or NOTHING in self.sets.values():
            return self if NOTHING in other.sets.values() else other
        sets = {axis: self._listed(axis) | other._listed(axis) for axis in _axes(self, other)}
        return Region(sets, self.link if self.link == other.link else None)

    def in_op(self, axes: OpAxes, index: int) -> Region:
        """Returns the part of an op's work that touches this region of its tensor at `index`."""
        lines = enumerate(axes.positions)
        free = {along[index]: number for number, along in lines if along.line.is_independent}
        free.pop(None, None)
        return self._renamed(free)

    def in_tensor(self, axes: OpAxes, index: int) -> Region:
        """Returns the part of the op's tensor at `index` that this region of its work touches."""
        stretches: dict[int, Stretch] = {}
        for number, along in enumerate(axes.positions):
            if stretch := along[index]:
                stretches[number] = stretch
        return self._renamed(stretches)

    def _renamed(self, names: Mapping[Any, Hashable]) -> Region:
        """Returns the region along just the axes in `names`, under their new names."""
        if self is WHOLE:
            return self
        if not names:
            return Region.of_examples(self.examples)
        link = self.link
        if link and link.queries in names and link.keys in names:
            sets = {name: self._listed(axis) for axis, name in names.items()}
            return Region(sets, Link(names[link.queries], names[link.keys], link.pattern))
        return Region({name: self.along(axis) for axis, name in names.items()})

    def _listed(self, axis: Hashable) -> RowSet:
        return self.sets.get(axis) or self.examples


def _axes(*regions: Region) -> Iterable[Hashable]:
    axes = dict.fromkeys(axis for region in regions for axis in region.sets if axis is not None)
    return axes or [None]


WHOLE = Region.of_examples(EVERYTHING)
EMPTY = Region.of_examples(NOTHING)
