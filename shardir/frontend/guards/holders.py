"""The mutable things that hold Python state, all read and written as dicts."""

import gc
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any

Contents = dict[Any, Any]
ABSENT: Any = type("Absent", (), {"__repr__": lambda _: "absent"})()
"""The value of a key that is not there."""


@dataclass(eq=False, slots=True)
class Holder:
    """Reads and writes the state of one mutable object, `target`, as a dict.

    A walk keeps what `read` gave. That is enough to see changes, to undo them and to repeat them.
    """

    target: Any

    def read(self) -> Contents:
        """Returns a shallow copy of the state."""
        raise NotImplementedError

    def write(self, contents: Contents) -> None:
        """Replaces the whole state by `contents`."""
        raise NotImplementedError

    def changes_from(self, before: Contents) -> Contents:
        """Returns the new value of each key that has another object, or `ABSENT` if it has gone."""
        now = self.read()
        are_identical = map(is_, chain(now, now.values()), chain(before, before.values()))
        if len(now) == len(before) and all(are_identical):
            return {}
        return {
            key: now.get(key, ABSENT)
            for key in before | now
            if now.get(key, ABSENT) is not before.get(key, ABSENT)
        }

    def change(self, changes: Contents) -> None:
        """Sets some keys, and deletes those whose new value is `ABSENT`."""
        merged = self.read() | changes
        self.write({key: value for key, value in merged.items() if value is not ABSENT})


class Items(Holder):
    """A dict, which may be an object's `__dict__`."""

    def read(self) -> Contents:
        kind = OrderedDict if isinstance(self.target, OrderedDict) else dict
        return dict(kind.items(self.target))

    def write(self, contents: Contents) -> None:
        # Subclasses may refuse `update` or check what is set, as transformers' outputs do.
        if list(self.target) != list(contents)[: len(self.target)]:
            self.target.clear()
        for key, value in contents.items():
            self.target[key] = value


class Elements(Holder):
    """A list or a deque."""

    def read(self) -> Contents:
        return dict(enumerate(self.target))

    def write(self, contents: Contents) -> None:
        self.target.clear()
        self.target.extend(contents.values())


class Members(Holder):
    """A set."""

    def read(self) -> Contents:
        return dict.fromkeys(self.target, True)

    def write(self, contents: Contents) -> None:
        self.target.clear()
        self.target.update(contents)


@dataclass(eq=False, slots=True)
class Attributes(Holder):
    """Some attributes that are in no dict, such as slots or the contents of a closure's cell."""

    names: Iterable[str]

    def read(self) -> Contents:
        return {name: value for name in self.names if (value := self._get(name)) is not ABSENT}

    def write(self, contents: Contents) -> None:
        for name in self.names:
            if name not in contents and self._get(name) is not ABSENT:
                delattr(self.target, name)
            elif name in contents and self._get(name) is not contents[name]:
                setattr(self.target, name, contents[name])

    def _get(self, name: str) -> Any:
        try:
            return getattr(self.target, name)
        except (AttributeError, ValueError):  # an empty slot, or an empty cell
            return ABSENT


@dataclass(eq=False, slots=True)
class Globals(Holder):
    """Some of a module's variables. The others, such as the loop's own counter, do not count."""

    names: Collection[Any]
    """The variables that count. They need not exist yet."""

    def read(self) -> Contents:
        return {name: self.target[name] for name in sorted(self.target.keys() & self.names)}

    def write(self, contents: Contents) -> None:
        for name, value in self.changes_from(contents).items():
            if name in contents:
                self._set(name, contents[name])
            elif value is not ABSENT:
                self._delete(name)

    def _set(self, name: Any, value: Any) -> None:
        self.target[name] = value

    def _delete(self, name: Any) -> None:
        del self.target[name]


@dataclass(eq=False, slots=True)
class ClassAttributes(Globals):
    """Some of the attributes that a class defines itself."""

    owner: type

    @staticmethod
    def of(owner: type, names: Collection[str]) -> "ClassAttributes":
        namespace = gc.get_referents(vars(owner))[0]  # the dict behind the read-only view
        return ClassAttributes(namespace, names, owner)

    def _set(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)

    def _delete(self, name: str) -> None:
        delattr(self.owner, name)
