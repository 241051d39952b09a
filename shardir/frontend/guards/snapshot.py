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
from shardir.frontend.guards.traversal import Path, Reach
from shardir.frontend.guards.walk import Walk
from shardir.interop.private import modules

Roots = Mapping[str, Any]
"""Where the walk begins, by name: the model, and the function that calls it."""


class StoredNumber(NamedTuple):
    value: int | float
    position: int
    """In the snapshot's key."""
    holder: Holder
    key: Any


class Snapshot:
    """A trace that was made at one moment holds at any other whose snapshot has an equal `key`."""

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
        for held in self.walk.held if names and not self._check.passes() else ():
            is_named = (
                held.names is None
                and not isinstance(held.holder, Globals)
                and held.path.key in names
            )
            for key, value in held.holder.changes_from(held.contents).items():
                is_equal = type(value) in (int, float, str) and value == held.contents.get(key)
                if (is_named or key in names) and not is_equal:
                    yield str(
                        Path(
                            held.path, key if type(key) is str and key != "cell_contents" else None
                        )
                    )

    def key_without(self, positions: tuple[int, ...]) -> tuple[Any, ...]:
        """The key, with the numbers at these positions left out."""
        if positions not in self._keys:
            tokens = list(self.key)
            for position in self.walk.numbers.keys() & positions:
                tokens[position] = None
            self._keys[positions] = tuple(tokens)
        return self._keys[positions]

    @cached_property
    def numbers(self) -> dict[str, StoredNumber]:
        """Those that can be replaced, by name. One in a tuple or in a cache cannot."""
        writable = (held for held in self.walk.held if type(held.holder) is not Cached)
        holders = {(id(held.path), key): held for held in writable for key in held.contents}
        found: dict[str, list[StoredNumber]] = {}
        for position, value in self.walk.numbers.items():
            parent, key = path = self.walk.paths[position]
            key = "cell_contents" if key is None else key
            if held := holders.get((id(parent), key)):
                found.setdefault(str(path), []).append(
                    StoredNumber(value, position, held.holder, key)
                )
        return {name: first for name, (first, *others) in found.items() if not others}

    @contextmanager
    def with_numbers(self, replacements: Mapping[str, Any]) -> Generator[None]:
        """Puts other objects in the places of some `numbers`."""
        with ExitStack() as stack:
            for name, replacement in replacements.items():
                value, _, holder, key = self.numbers[name]
                stack.callback(holder.change, {key: value})
                holder.change({key: replacement})
            yield

    def difference_from(self, key: tuple[Any, ...], ignored: tuple[int, ...] = ()) -> str | None:
        """The first object in which this differs from an earlier snapshot's key."""
        places = zip(self.key_without(ignored), key, self.walk.paths, strict=False)
        return next((str(path) for token, other, path in places if token != other), None)


def start_walk(roots: Roots, scope: Scope, reach: Reach) -> Walk:
    walk = Walk(scope, reach)
    for name, root in {**roots, "torch.nn": modules.GLOBAL_HOOKS}.items():
        walk.visit(name, root)
    for namespace, names in scope.variables:
        walk.visit_variables(*scope.namespaces[namespace], names)
    for namespace, names in scope.library_variables if reach is Reach.LIBRARIES else ():
        walk.visit_library(*scope.namespaces[namespace], names)
    return walk
