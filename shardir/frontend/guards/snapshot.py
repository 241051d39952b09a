"""The Python state within a scope at one moment."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from operator import is_
from typing import Any, NamedTuple

from shardir.frontend.guards.hidden_state import Cached
from shardir.frontend.guards.holders import Globals, Holder
from shardir.frontend.guards.quick_check import QuickCheck
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.traversal import Reach
from shardir.frontend.guards.walk import Walk
from shardir.interop.private import modules

Roots = Mapping[str, Any]
"""Where the walk begins, by name: the model, and the function that calls it."""


class StoredNumber(NamedTuple):
    """A number in Python state, and its place: `holder.read()[key]`."""

    value: int | float
    position: int
    """The index of its token in the snapshot's key."""
    holder: Holder
    key: Any


class Snapshot:
    """A finished walk over the state in a scope, with a `key` that sums it up.

    A trace that was made at one moment holds at any other whose snapshot has an equal key.
    """

    def __init__(self, roots: Roots, scope: Scope) -> None:
        self.roots = roots
        self.walk = start_walk(roots, scope, Reach.LIBRARIES)
        self.key = tuple(self.walk.tokens)
        self._keys: dict[tuple[int, ...], tuple[Any, ...]] = {(): self.key}
        self._check = QuickCheck(self.walk)

    def is_current(self, roots: Roots) -> bool:
        """Returns whether every object still holds the very same objects."""
        return all(map(is_, roots.values(), self.roots.values())) and self._check.passes()

    def changed_for_backward(self) -> Iterator[str]:
        """Yields the places that have changed since, and that only the backward pass reads."""
        names = self.walk.scope.backward_names
        if not names or self._check.passes():
            return
        for held in self.walk.held:
            # If the backward pass names a container, it may read any item of it.
            is_container = held.names is None and not isinstance(held.holder, Globals)
            is_read_whole = is_container and held.path.key in names
            for key, value in held.holder.changes_from(held.contents).items():
                is_equal = type(value) in (int, float, str) and value == held.contents.get(key)
                if (is_read_whole or key in names) and not is_equal:
                    yield held.place_of(key)

    def key_without(self, positions: tuple[int, ...]) -> tuple[Any, ...]:
        """Returns the key without the numbers at these positions, for which a trace has symbols."""
        if positions not in self._keys:
            tokens = list(self.key)
            for position in self.walk.numbers.keys() & positions:
                tokens[position] = None
            self._keys[positions] = tuple(tokens)
        return self._keys[positions]

    @cached_property
    def numbers(self) -> dict[str, StoredNumber]:
        """The numbers that a symbol can replace, by path. One in a tuple or a cache cannot be."""
        writable = (held for held in self.walk.held if type(held.holder) is not Cached)
        holders = {(id(held.path), key): held for held in writable for key in held.contents}
        found: dict[str, list[StoredNumber]] = {}
        for position, value in self.walk.numbers.items():
            path = self.walk.paths[position]
            key = "cell_contents" if path.key is None else path.key
            if held := holders.get((id(path.parent), key)):
                number = StoredNumber(value, position, held.holder, key)
                found.setdefault(str(path), []).append(number)
        # A path that spells the same as another cannot name a symbol.
        return {name: first for name, (first, *others) in found.items() if not others}

    @contextmanager
    def with_numbers(self, replacements: Mapping[str, Any]) -> Generator[None]:
        """Puts other objects in the places of some `numbers`, for as long as the block runs."""
        with ExitStack() as stack:
            for name, replacement in replacements.items():
                value, _, holder, key = self.numbers[name]
                stack.callback(holder.change, {key: value})
                holder.change({key: replacement})
            yield

    def difference_from(self, key: tuple[Any, ...], ignored: tuple[int, ...] = ()) -> str | None:
        """Returns the path of the first object that differs from an earlier snapshot's key."""
        places = zip(self.key_without(ignored), key, self.walk.paths, strict=False)
        return next((str(path) for token, other, path in places if token != other), None)


def start_walk(roots: Roots, scope: Scope, reach: Reach) -> Walk:
    """Returns a walk that has visited the roots, torch's global hooks and the scope's variables."""
    walk = Walk(scope, reach)
    for name, root in {**roots, "torch.nn": modules.GLOBAL_HOOKS}.items():
        walk.visit(name, root)
    for namespace, names in scope.variables:
        walk.visit_variables(*scope.namespaces[namespace], names)
    if reach is Reach.LIBRARIES:
        for namespace, names in scope.library_variables:
            walk.visit_library(*scope.namespaces[namespace], names)
    return walk
