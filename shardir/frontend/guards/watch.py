"""Watches a trace's code for what it can read, what it changes, and what cannot be guarded."""

import random
from collections.abc import Generator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch

from shardir.frontend.guards.follower import Follower
from shardir.frontend.guards.gaps import Gap
from shardir.frontend.guards.hidden_state import Cached, Lock, RandomState
from shardir.frontend.guards.holders import ABSENT, Contents, Globals
from shardir.frontend.guards.natives import PLAIN
from shardir.frontend.guards.reads import Reads
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.snapshot import Roots, start_walk
from shardir.frontend.guards.traversal import Blind, Path, Reach, Visited
from shardir.frontend.guards.tripwire import Tripwire
from shardir.interop.private.sym_nodes import from_torch
from shardir.support.errors import ShardirError

_DRAWS: dict[str, Any] = {"random": random.random, "np.random": np.random.rand}
_GLOBAL_GENERATORS = {name: draw.__self__ for name, draw in _DRAWS.items()}

_DRAW_ADVICE = "draw with torch (torch.rand) and choose with torch.where"

Changes = list[tuple[Visited, Contents]]
"""Each object that has changed, with the new values of the keys that differ."""


class Watch:
    """Watches all code that runs inside `running()`. The tracer makes one for each trace.

    Python can reach an object only through a name in its code. So just before a line first runs,
    the walk follows its names, and thus records the old state of all that the line can change.
    """

    def __init__(self, roots: Roots) -> None:
        self.roots = roots
        self.walk = start_walk(roots, Scope(), Reach.NAMED)
        self._reads = Reads(self.walk)
        self._follower = Follower(roots, self._reads, self._set_tripwires)
        self._generators = [
            _held(generator, name) for name, generator in _GLOBAL_GENERATORS.items()
        ]
        self.walk.held[:0] = self._generators  # whoever draws from them, they are put back
        self._disregarded: dict[int, Contents] = {}
        self._is_running = False
        self._refusal: ShardirError | None = None

    @property
    def scope(self) -> Scope:
        return self._reads.scope

    @contextmanager
    def running(self) -> Generator[None]:
        """Follows the code in the block. Raises if that code uses a stream."""
        self._is_running = True
        try:
            self._set_tripwires()
            with self._follower.following():
                yield
        finally:
            self._is_running = False
            self._release_libraries()
        if self._refusal:  # the model has swallowed it
            raise self._refusal

    def changes(self) -> Changes:
        """Returns what the watched code has changed, and each step must change again."""
        found = []
        for held in self.walk.held:
            contents = held.holder.changes_from(held.contents)
            if not contents or not self._is_the_models(held):
                continue
            before = held.contents | self._disregarded.get(id(held), {})
            contents = {
                key: new for key, new in contents.items() if not _same(new, before.get(key, ABSENT))
            }
            if contents:
                found.append((held, contents))
        return found

    def disregard_changes(self) -> None:
        """Leaves what has changed so far out of `changes`. It is still undone in the end."""
        self._disregarded = {id(held): contents for held, contents in self.changes()}

    def include(self, changes: Changes) -> None:
        """Widens the scope, so that a snapshot reaches all of `changes`. Undo them first."""
        self.walk.learn(key for _, contents in changes for key in contents if type(key) is str)
        drawn = [held.path.key for held, _ in changes if self._is_global_generator(held)]
        self._reads.note_variables("", _GLOBAL_GENERATORS, drawn)

    def gap(self, changes: Changes) -> Gap | None:
        """Returns the gravest reason why the trace holds for one step only, if there is one.

        Undo the changes first.
        """
        if grave := [gap for gap in self._reads.gaps if gap.advice]:
            return max(grave, key=lambda gap: gap.is_hidden)
        if gap := self._gap_of_draws(changes):
            return gap
        if self._reads.gaps:
            return self._reads.gaps[0]
        blind = self._first_blind()
        return self._reads.mentions.gap_at(blind, self.roots) if blind else None

    def _gap_of_draws(self, changes: Changes) -> Gap | None:
        """Returns a gap if the code has drawn from a generator other than torch's default one."""
        for held, _ in reversed(changes):
            if isinstance(held.holder, RandomState):
                is_global = held.path.parent is None
                position = self._reads.library_draw if is_global else None
                if position is None:
                    _, position = self._reads.mentions.named_part(held.path)
                deed = f"draws from {held.holder.library}'s random generator"
                return Gap(deed, position, _DRAW_ADVICE)
        return None

    def _first_blind(self) -> Blind | None:
        """Returns an object that the code has used, and that no walk can compare."""
        for held in self.walk.held:
            if type(held.holder) is Cached and _has_changed(held):
                return Blind(held.path, "a cache that grows")
        if not self.walk.blind:
            return None
        # torch's code has names such as `stream` and `state` too, but does not use them on the
        # user's trainer. So only what a narrower walk meets counts.
        blind = start_walk(self.roots, self.scope, Reach.USED).blind
        return blind[0] if blind else None

    def _is_global_generator(self, held: Visited) -> bool:
        return any(held is each for each in self._generators)

    def _is_the_models(self, held: Visited) -> bool:
        """Returns whether a change is the model's own, and so one to repeat."""
        if self._is_global_generator(held):  # imports and other threads draw from these too
            return id(held.holder.target) in self.walk.index or self._reads.library_draw is not None
        return not isinstance(held.holder, Cached | Lock)

    def _release_libraries(self) -> None:
        """Stops watching the namespaces of libraries, unless the model has stored data in them.

        A trace patches libraries itself, and that must not count as the model's change.
        """
        idle = {id(held) for held in self.walk.in_libraries if not _has_new_data(held)}
        self.walk.held[:] = [held for held in self.walk.held if id(held) not in idle]
        self.walk.in_libraries.clear()

    def _set_tripwires(self) -> None:
        """Puts a tripwire in the place of each stream that the walk has newly met.

        A stream that cannot be replaced, as in a tuple or behind a bound method, counts as used.
        """
        while self.walk.streams:
            stream, path = self.walk.streams.pop()
            trip = partial(self._refuse_stream, path)
            holders = (held for held in reversed(self.walk.held) if held.path is path.parent)
            places = [
                (held, key)
                for held in holders
                for key, value in held.contents.items()
                if value is stream
            ]
            if not places:
                trip()
            for held, key in places:
                held.holder.change({key: Tripwire(stream, trip, lambda: self._is_running)})

    def _refuse_stream(self, path: Path) -> NoReturn:
        file, line = self._reads.mentions.latest
        self._refusal = self._refusal or ShardirError(
            f"the forward pass takes values from the iterator or queue {path}, but a trace can "
            "neither undo that nor repeat it; call next() in the loop, and pass the value in the "
            "batch or set it as an attribute",
            f"{file}:{line}" if file else None,
        )
        raise self._refusal


def _held(generator: Any, name: str) -> Visited:
    holder = RandomState(generator)
    return Visited(holder, holder.read(), Path(None, name))


def _has_changed(held: Visited) -> bool:
    return bool(held.holder.changes_from(held.contents))


def _has_new_data(held: Visited) -> bool:
    """Returns whether data was stored in a namespace.

    Functions and modules do not count: a library that loads them lazily stores them at first use.
    """
    assert isinstance(held.holder, Globals)
    changed = held.holder.changes_from(held.contents).values()
    return any(not callable(value) and not isinstance(value, ModuleType) for value in changed)


def _same(first: Any, second: Any) -> bool:
    """Returns whether putting one object in the other's place changes nothing."""
    is_same_type = type(first) is type(second)
    if is_same_type and type(first) is torch.Size:
        # Comparing the symbolic sizes themselves would make a guard.
        return list(map(from_torch, first)) == list(map(from_torch, second))
    if Tripwire.behind(first) is Tripwire.behind(second):
        return True
    return is_same_type and issubclass(type(first), (*PLAIN, float)) and first == second
