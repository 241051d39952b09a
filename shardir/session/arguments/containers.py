"""Recording what a call does to the lists, dicts and dataclasses among its arguments.

The model works on copies of the caller's containers, so its changes are replayed on the originals.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from shardir.interop import trees

Changes = dict[trees.Path, dict[Any, Any]]
"""The new contents of each container that has changed."""


class Kept(NamedTuple):
    """Stands for the item that a container had under `key`, so that the caller keeps its own."""

    key: Any


class Containers:
    """The containers among some arguments, each with the contents that it had at first."""

    def __init__(self, arguments: Mapping[Any, Any]) -> None:
        self._found = {
            path: (container, _contents(container)) for path, container in _containers_in(arguments)
        }

    def changes(self) -> Changes:
        """Returns the new contents of each container that has changed since this was made."""
        changes: Changes = {}
        for path, (container, old) in self._found.items():
            new = _contents(container)
            if list(new) != list(old) or any(new[key] is not item for key, item in old.items()):
                kept = {id(item): Kept(key) for key, item in old.items()}
                changes[path] = {key: kept.get(id(item), item) for key, item in new.items()}
        return changes

    def apply(self, changes: Changes) -> None:
        """Makes to these containers the changes that were made to their copies."""
        for path, new in changes.items():
            container, old = self._found[path]
            contents = {
                key: old[item.key] if isinstance(item, Kept) else item for key, item in new.items()
            }
            _fill(container, contents)


def _containers_in(value: Any, path: trees.Path = ()) -> Iterator[tuple[trees.Path, Any]]:
    for key, item in _contents(value).items():
        if isinstance(item, list | Mapping) or trees.is_dataclass_instance(item):
            yield (*path, key), item
        yield from _containers_in(item, (*path, key))


def _contents(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return dict(trees.fields_of(value) or {}) if trees.is_dataclass_instance(value) else {}


def _fill(container: Any, contents: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = contents.values()
    elif isinstance(container, MutableMapping):
        for key in container.keys() - contents.keys():
            del container[key]
        for key, item in contents.items():
            container[key] = item
    else:
        for name, item in contents.items():
            setattr(container, name, item)
