"""The Python state within a scope at one moment, and a quick check that none of it has been touched since."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch

from shardir.frontend.guards.holders import Elements, Holder, Items, Members
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.walk import Held, Walk
from shardir.interop.private import modules

Roots = Mapping[str, Any]
"""Where the walk begins, by name: the model, and the function that calls it."""

_describe = attrgetter("requires_grad", "dtype", "shape")
_hooks = attrgetter(*modules.TENSOR_HOOKS)


class StoredNumber(NamedTuple):
    value: int | float
    position: int
    """In the snapshot's key."""
    holder: Holder
    key: Any


class Snapshot:
    """A trace that was made at one moment holds at any other whose snapshot has an equal `key`."""

    def __init__(self, roots: Roots, scope: Scope) -> None:
        self.roots, self.walk = roots, start_walk(roots, scope)
        self.key = tuple(self.walk.tokens)
        self._keys: dict[tuple[int, ...], tuple[Any, ...]] = {(): self.key}
        # The check runs before every step, so each kind of object is compared in one pass at C's speed.
        kinds: defaultdict[str, list[Held]] = defaultdict(list)
        for held in self.walk.held:
            kinds[_kind_of(held)].append(held)
        self._of_dicts, self._others = kinds["dict"], kinds["other"]
        self._dicts, self._lists, self._empty, self._hooked = (
            [held.holder.target for held in kinds[kind]] for kind in ("dict", "list", "empty", "hooks")
        )
        self._tensors = [item for item in self.walk.objects if isinstance(item, torch.Tensor) and not item.is_nested]
        self._versions = modules.dict_versions(self._dicts)
        self._outline, self._values = self._current_outline(), list(self._current_values())

    def is_current(self, roots: Roots) -> bool:
        """Whether every object still holds the very same objects."""
        return (
            all(map(is_, roots.values(), self.roots.values()))
            and self._dicts_are_current()
            and not any(self._empty)
            and self._current_outline() == self._outline
            and all(map(is_, self._current_values(), self._values))
            and not any(holder.changes_from(contents) for holder, contents, _ in self._others)
        )

    def _dicts_are_current(self) -> bool:
        """One that has been written to may hold what it did again, as after a trace."""
        if (versions := modules.dict_versions(self._dicts)) != self._versions:
            for (holder, contents, _), now, before in zip(self._of_dicts, versions, self._versions, strict=True):
                if now != before and (holder.changes_from(contents) or not all(map(is_, holder.target, contents))):
                    return False
            self._versions = versions
        return True

    def changed_outside_scope(self) -> set[str]:
        """The attributes that have changed since, and that no code was seen to name."""
        changed = chain.from_iterable(holder.changes_from(contents) for holder, contents, _ in self.walk.held)
        return {name for name in changed if type(name) is str} - self.walk.names - modules.CACHES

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
        """Those that can be replaced, by name. One in a tuple cannot."""
        holders = {(id(held.path), key): held for held in self.walk.held for key in held.contents}
        found: dict[str, list[StoredNumber]] = {}
        for position, value in self.walk.numbers.items():
            parent, key = path = self.walk.paths[position]
            key = "cell_contents" if key is None else key
            if held := holders.get((id(parent), key)):
                found.setdefault(str(path), []).append(StoredNumber(value, position, held.holder, key))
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

    def _current_outline(self) -> object:
        return list(map(len, self._lists)), list(map(_describe, self._tensors))

    def _current_values(self) -> chain[Any]:
        return chain.from_iterable(chain(self._lists, map(_hooks, self._hooked)))


def _kind_of(held: Held) -> str:
    holder = held.holder
    if not held.contents and isinstance(holder, Items | Elements | Members):
        return "empty"
    if getattr(holder, "names", ()) == modules.TENSOR_HOOKS:
        return "hooks"
    return "dict" if type(holder) is Items else "list" if type(holder) is Elements else "other"


def start_walk(roots: Roots, scope: Scope) -> Walk:
    walk = Walk(scope)
    for name, root in {**roots, "torch.nn": modules.GLOBAL_HOOKS}.items():
        walk.visit(name, root)
    for namespace, names in scope.variables:
        walk.visit_variables(scope.namespaces[namespace], names)
    return walk
