"""The queue and the records of a walk over Python objects. Subclasses know the kinds of object."""

from __future__ import annotations

import enum
import hashlib
from collections import defaultdict, deque
from collections.abc import Collection, Container, Iterable
from typing import Any, NamedTuple

from shardir.frontend.guards.hidden_state import Encoded
from shardir.frontend.guards.holders import Contents, Globals, Holder
from shardir.frontend.guards.natives import PLAIN
from shardir.frontend.guards.scope import Scope
from shardir.interop.private import modules
from shardir.interop.private.transformers_tracing import without_idle_repeats

MAX_ITEMS = 4096
"""The walk does not enter the items of a larger container, such as a data set."""

_UNSPOKEN = (None, "", *modules.TABLES)
"""The keys that a path's text leaves out: `model._modules.head` reads `model.head`."""
_FLAT = frozenset((*PLAIN, float))


class Path(NamedTuple):
    """How an object was reached, such as `model.layers.0.scale`. It is alike on every rank."""

    parent: Path | None
    key: Any

    def __str__(self) -> str:
        if self.parent is None:
            return str(self.key)
        if self.key is None or type(self.key) is str:
            return str(self.parent) if self.key in _UNSPOKEN else f"{self.parent}.{self.key}"
        return f"{self.parent}[{_spelled(self.key):.40}]"


def _spelled(key: Any) -> str:
    """Returns a dict's key as text, without the address that most objects have in their `repr`."""
    if type(key) is tuple:
        return f"({', '.join(map(_spelled, key))})"
    return repr(key) if issubclass(type(key), (*PLAIN, float)) else f"<{type(key).__name__}>"


class Visited(NamedTuple):
    """A mutable object that the walk has met, with what it held at that time."""

    holder: Holder
    contents: Contents
    path: Path
    names: Container[str] | None = None
    """The keys that count, or None if all do."""

    def place_of(self, key: object) -> str:
        """Returns the path of an attribute as text, or the object's own for any other key."""
        is_name = isinstance(key, str) and key != "cell_contents"
        return str(Path(self.path, key if is_name else None))


class Blind(NamedTuple):
    """An object that the walk cannot compare in full."""

    path: Path
    what: str
    """A description for messages, such as "a weak reference". It may be empty."""


class Reach(enum.Enum):
    """How far a walk goes."""

    USED = enum.auto()
    """To what was most likely read: the user's plain objects only by names in followed code."""
    NAMED = enum.auto()
    """To all that can be named from the model, the loss and the globals of followed code."""
    LIBRARIES = enum.auto()
    """Also to the functions and settings that trusted code looks up in its own namespaces."""


class Traversal:
    """Visits objects breadth first, and gives each a token.

    Two walks with equal `tokens` met alike objects in the same order. An attribute is followed only
    if its name is in the scope. The others wait, since the scope grows while a trace runs.
    """

    def __init__(self, scope: Scope, reach: Reach) -> None:
        self.scope = scope
        self.reach = reach
        self.names = set(scope.names)
        self.followed_names = set(scope.followed_names)
        self.module_names = set(scope.module_names)
        self.objects: list[Any] = []
        self.index: dict[int, int] = {}
        """The position of each object in `objects`, by its `id`."""
        self.held: list[Visited] = []
        self.blind: list[Blind] = []
        self.tokens: list[Any] = []
        self.paths: list[Path] = []
        """The path of each token."""
        self._routes: list[Path] = []
        """The path of each object."""
        self._queue: deque[tuple[Any, Path]] = deque()
        self._last: deque[tuple[Any, Path]] = deque()
        """What weak references lead to. It waits until all that is held strongly has been met."""
        self._unread: defaultdict[tuple[int, str], list[tuple[Any, Path]]] = defaultdict(list)
        """The attributes that wait, by the `id` of a set of names and the name that it lacks."""
        self._hook_numbers: dict[Any, int] = {}

    def visit(self, name: str, root: Any) -> None:
        """Visits all that can be reached from `root`, under paths that start with `name`."""
        self._queue.append((root, Path(None, name)))
        self._run()

    def visit_variables(
        self, name: str, namespace: dict[Any, Any], variables: Collection[Any]
    ) -> None:
        """Visits some of the variables in the namespace that is called `name`."""
        self._hold(Globals(namespace, frozenset(variables)), Path(None, name))
        self._run()

    def path_of(self, position: int) -> Path:
        """Returns the path of `objects[position]`."""
        return self._routes[position]

    def restore(self) -> None:
        """Makes every object hold again what it did when the walk first came by."""
        for held in reversed(self.held):
            if held.holder.changes_from(held.contents):
                held.holder.write(held.contents)

    def _token(self, item: Any, path: Path) -> Any:
        """Queues what an object holds, and returns what else tells it from others."""
        raise NotImplementedError

    def _run(self) -> None:
        while self._queue or self._last:
            is_weak = not self._queue
            item, path = (self._last if is_weak else self._queue).popleft()
            if is_weak and id(item) not in self.index:  # a guard that held it would keep it alive
                self.blind.append(Blind(path, "a weak reference"))
            self._note(self._token(item, path), path)

    def _add_names(self, known: set[str], names: Iterable[str]) -> list[str]:
        """Adds names to `known`, queues the attributes that waited for them, and returns
        the new.
        """
        new = sorted(set(names) - known)
        known.update(new)
        for name in new:
            self._queue.extend(self._unread.pop((id(known), name), ()))
        return new

    def _register(self, item: Any, path: Path) -> None:
        self.index[id(item)] = len(self.objects)
        self.objects.append(item)
        self._routes.append(path)

    def _note(self, token: Any, path: Path) -> None:
        self.tokens.append(token)
        self.paths.append(path)

    def _hold(self, holder: Holder, path: Path, names: set[str] | None = None) -> None:
        """Notes what a holder has, and follows all of it, or only `names`."""
        contents = holder.read()
        self.held.append(Visited(holder, contents, path, names))
        if isinstance(holder, Encoded):
            self._note(hashlib.sha256(contents[""]).digest(), path)
        else:
            self._follow(path, contents if names is None else self._named(contents, path, names))

    def _named(self, contents: Contents, path: Path, names: set[str]) -> Contents:
        """Returns the attributes that count by now. The others wait."""
        for name in contents.keys() - names - modules.CACHES:
            self._unread[id(names), name].append((contents[name], Path(path, name)))
        return {
            name: value
            for name, value in contents.items()
            if name in names and name not in modules.CACHES
        }

    def _follow(self, path: Path, contents: Contents) -> None:
        """Queues each value of `contents`, and each key that is more than a plain value."""
        if len(contents) > MAX_ITEMS and path.key not in modules.TABLES:
            return self._note_large(path, contents)
        if type(path.key) is str and path.key in modules.HOOK_TABLES:
            contents = self._renumbered(contents)
        self._note(tuple(key if type(key) in _FLAT else None for key in contents), path)
        is_cell = "cell_contents" in contents
        for key, value in contents.items():
            self._queue.append((value, Path(path, None if is_cell else key)))
            if type(key) not in _FLAT or key is None:
                self._queue.append((key, path))

    def _renumbered(self, hooks: Contents) -> Contents:
        """Returns a table of hooks without what has no effect: handles' numbers, and idle
        repeats.
        """
        numbers = self._hook_numbers
        kept = without_idle_repeats(hooks)
        return {numbers.setdefault(key, len(numbers)): hook for key, hook in kept.items()}

    def _note_large(self, path: Path, contents: Contents) -> None:
        """Notes a container that is too large to enter. One of plain values is still compared."""
        items = (*contents, *contents.values())
        kinds = tuple(map(type, items))
        if _FLAT.issuperset(kinds):
            self._note((kinds, items), path)
        else:
            self.blind.append(Blind(path, f"a container of over {MAX_ITEMS:,} objects"))
            self._note(len(contents), path)
