"""Watching the code that a trace runs: what it can read, and what it changes."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

import torch

from shardir.frontend.guards.holders import ABSENT, Contents
from shardir.frontend.guards.scope import MODULE_INTERNALS, OWN_FOLDER, Scope, attributes_in, variables_in
from shardir.frontend.guards.snapshot import Roots, start_walk
from shardir.frontend.guards.walk import PLAIN, Held
from shardir.interop.private.sym_nodes import from_torch


class Watch:
    """Python can reach an object only through a name in its code. So just before a function first runs, the walk
    follows its names, and then knows how everything that the function can change was before.
    """

    def __init__(self, roots: Roots, names: frozenset[str] = frozenset()) -> None:
        """`names` count even if no code is seen to use them."""
        packages = frozenset(getattr(root, "__module__", "").partition(".")[0] for root in roots.values())
        self._scope = Scope(MODULE_INTERNALS | names, packages=packages)
        self.roots, self.walk = roots, start_walk(roots, self._scope)
        self._seen: set[CodeType] = set()
        self._variables: dict[int, set[str]] = {}
        self.users_names: set[str] = set()
        """The names in the code of the user's own that has run."""
        self._paused = 0
        self._disregarded: dict[int, Contents] = {}

    @property
    def scope(self) -> Scope:
        variables = tuple((namespace, tuple(sorted(names))) for namespace, names in self._variables.items())
        return replace(self._scope, names=frozenset(self.walk.names), variables=variables)

    @contextmanager
    def running(self) -> Generator[None]:
        debugger = sys.gettrace()

        def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
            if not self._paused and frame.f_code not in self._seen and self._note(frame):
                return self._until_return
            return debugger and debugger(frame, event, argument)

        sys.settrace(on_call)
        try:
            yield
        finally:
            if sys.gettrace() is on_call:  # Python removes a trace function that raises
                sys.settrace(debugger)

    def changes(self) -> list[tuple[Held, Contents]]:
        found = []
        for held in self.walk.held:
            if contents := held.holder.changes_from(held.contents):
                before = held.contents | self._disregarded.get(id(held), {})
                contents = {key: new for key, new in contents.items() if not _same(new, before.get(key, ABSENT))}
                found += [(held, contents)] if contents else []
        return found

    def disregard_changes(self) -> None:
        """What has changed so far is still undone, but is not among the `changes`."""
        self._disregarded = {id(held): contents for held, contents in self.changes()}

    def iterator_in_use(self) -> str | None:
        """One that the user's code may have advanced with `next`, which can be neither undone nor repeated."""
        objects = enumerate(self.walk.objects) if "next" in self.users_names else ()
        return next((str(self.walk.path_of(i)) for i, item in objects if issubclass(type(item), Iterator)), None)

    def _note(self, frame: FrameType) -> bool:
        """Returns whether to look away until the frame returns, as from an import."""
        code = frame.f_code
        if code.co_name == "_find_and_load":
            self._paused += 1
            frame.f_trace_lines = False
            return True
        self._seen.add(code)
        if not code.co_filename.startswith(OWN_FOLDER):
            self.walk.learn(attributes_in(code))
            if self._scope.is_the_users(frame.f_globals):
                self.users_names.update(code.co_names)
                self._note_variables(frame.f_globals, variables_in(code))
        return False

    def _note_variables(self, namespace: dict[str, Any], names: frozenset[str]) -> None:
        known = self._variables.setdefault(id(namespace), set())
        self._scope.namespaces[id(namespace)] = namespace
        self.walk.visit_variables(namespace, sorted(names - known))
        known |= names

    def _until_return(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._paused -= event == "return"
        return self._until_return


def _same(first: Any, second: Any) -> bool:
    if type(first) is type(second) is torch.Size:  # comparing symbolic sizes themselves would make a guard
        return list(map(from_torch, first)) == list(map(from_torch, second))
    return first is second or (type(first) is type(second) and isinstance(first, (*PLAIN, float)) and first == second)
