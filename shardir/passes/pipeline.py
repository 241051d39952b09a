"""`Pipeline`: an ordered list of passes, with named points at which more can be added.

`order.py` has the one that shardir runs. Whoever needs fewer passes takes a part of that one,
so their order is written once. This has nothing to do with pipeline parallelism: see `pipelining/`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from xdsl.ir import Operation
from xdsl.passes import ModulePass

from shardir.support.errors import ShardirError, did_you_mean


@dataclass(frozen=True)
class Point:
    """A named place in a pipeline, and the passes that have been added there.

    After those, the driver runs the ones that the module itself has for this point.
    """

    name: str
    passes: tuple[ModulePass, ...] = ()
    check: Callable[[Operation], None] | None = None
    """Raises if an op that an added pass has made or changed lacks the form of this point."""


Entry = ModulePass | Point


@dataclass(frozen=True)
class Pipeline:
    """Passes and points, in order. `PassManager(pipeline).run(module)` runs the passes.

    A method finds an entry by its name, and returns a new pipeline:
    `PIPELINE.after("plan").before("sharded")`. A pass that was added at a point is never found by
    its name, so it cannot move the ends of such a part.
    """

    entries: tuple[Entry, ...]
    source: Pipeline | None = None
    """The pipeline that this one was made from, if it is a part or a variant of another."""

    def __iter__(self) -> Iterator[ModulePass]:
        for entry in self.entries:
            if isinstance(entry, Point):
                yield from entry.passes
            else:
                yield entry

    @property
    def whole(self) -> Pipeline:
        """The pipeline with which `plan` and `fit-memory` compile their candidates."""
        return self.source or self

    def extended(self, point: str, passes: Iterable[ModulePass]) -> Pipeline:
        """Returns a new whole pipeline, which also runs `passes` at `point`."""
        points = {entry.name: entry for entry in self.entries if isinstance(entry, Point)}
        if point not in points:
            raise ShardirError(f"unknown point {point!r}; the points are {', '.join(points)}")
        old = points[point]
        new = replace(old, passes=(*old.passes, *passes))
        return Pipeline(tuple(new if entry is old else entry for entry in self.entries))

    def before(self, name: str) -> Pipeline:
        return self._with(self.entries[: self._index(name)])

    def through(self, name: str) -> Pipeline:
        return self._with(self.entries[: self._index(name) + 1])

    def starting_at(self, name: str) -> Pipeline:
        return self._with(self.entries[self._index(name) :])

    def after(self, name: str) -> Pipeline:
        return self._with(self.entries[self._index(name) + 1 :])

    def only(self, *names: str) -> Pipeline:
        """Returns the named entries, in the order that they have here."""
        return self._with(self.entries[index] for index in sorted(map(self._index, names)))

    def without(self, *names: str) -> Pipeline:
        return self._with(entry for entry in self.entries if entry.name not in names)

    def inserted(self, pass_: ModulePass, *, before: str) -> Pipeline:
        """Returns a variant with one more pass, which candidates are not compiled with."""
        index = self._index(before)
        return self._with((*self.entries[:index], pass_, *self.entries[index:]))

    def has(self, name: str) -> bool:
        return any(entry.name == name for entry in self.entries)

    def _index(self, name: str) -> int:
        names = [entry.name for entry in self.entries]
        if name not in names:
            raise ShardirError(f"the pipeline has no {name!r}{did_you_mean(name, names)}")
        return names.index(name)

    def _with(self, entries: Iterable[Entry]) -> Pipeline:
        return Pipeline(tuple(entries), self.whole)
