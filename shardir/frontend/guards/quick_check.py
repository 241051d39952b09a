"""The check before every step that nothing which a walk has met was touched since."""

from collections import defaultdict
from itertools import chain, repeat
from operator import attrgetter, is_
from types import FunctionType
from typing import Any

import torch

from shardir.frontend.guards.holders import Elements, Globals, Items, Members
from shardir.frontend.guards.traversal import Visited
from shardir.frontend.guards.trust import is_followed
from shardir.frontend.guards.walk import Walk
from shardir.interop.private import modules
from shardir.interop.private.transformers_tracing import without_idle_repeats

_describe = attrgetter("requires_grad", "dtype", "shape")
_hooks = attrgetter(*modules.TENSOR_HOOKS)
_definition = attrgetter("__code__", "__defaults__", "__kwdefaults__")
_contents = attrgetter("cell_contents")


class QuickCheck:
    """Tells whether a finished walk would go the same way again, at a fraction of its cost.

    It sorts the walk's objects by kind, and compares each kind in one pass at C's speed. A kind of
    holder that it does not know is compared by `Holder.changes_from`.
    """

    def __init__(self, walk: Walk) -> None:
        kinds: defaultdict[str, list[Visited]] = defaultdict(list)
        for held in walk.held:
            kinds[_kind_of(held)].append(held)
        self._of_dicts = kinds["dict"]
        self._others = kinds["other"]
        self._targets = {
            kind: [held.holder.target for held in each] for kind, each in kinds.items()
        }
        self._instances = walk.instances
        self._tensors = [
            item
            for item in walk.objects
            if issubclass(type(item), torch.Tensor) and not item.is_nested
        ]
        functions = (item for item in walk.objects if type(item) is FunctionType)
        self._functions = [function for function in functions if is_followed(function.__globals__)]
        self._versions = modules.dict_versions(self._all("dict"))
        self._outline = self._current_outline()
        self._values = list(self._current_values())

    def passes(self) -> bool:
        """Returns whether every object still holds the very same objects, where they count."""
        try:
            return (
                self._dicts_are_current()
                and not any(self._all("empty"))
                and self._current_outline() == self._outline
                and all(map(is_, self._current_values(), self._values))
                and not any(map(_has_changed, self._others))
            )
        except ValueError:  # a closed-over variable was deleted
            return False

    def _all(self, kind: str) -> list[Any]:
        return self._targets.get(kind, [])

    def _dicts_are_current(self) -> bool:
        """Returns whether no dict has changed, and reads only those with a new version.

        A dict that has been written to may hold what it did again, as after a trace.
        """
        if (versions := modules.dict_versions(self._all("dict"))) != self._versions:
            for held, now, before in zip(self._of_dicts, versions, self._versions, strict=True):
                if now != before and not _is_as_it_was(held):
                    return False
            self._versions = versions
        return True

    def _current_outline(self) -> object:
        """Returns what is compared by value: lengths of lists, and descriptions of tensors."""
        return list(map(len, self._all("list"))), list(map(_describe, self._tensors))

    def _current_values(self) -> chain[Any]:
        """Returns what is compared by identity."""
        return chain(
            chain.from_iterable(self._all("list")),
            chain.from_iterable(map(_hooks, self._all("hooks"))),
            chain.from_iterable(map(_definition, self._functions)),
            map(_contents, self._all("cell")),
            map(type, self._instances),
            map(object.__getattribute__, self._instances, repeat("__dict__")),
        )


def _is_as_it_was(held: Visited) -> bool:
    """Returns whether a walk would take the same from a dict as it did."""
    if type(held.path.key) is str and held.path.key in modules.HOOK_TABLES and held.names is None:
        now, before = map(without_idle_repeats, (held.holder.read(), held.contents))
        return list(now) == list(before) and all(map(is_, now.values(), before.values()))
    return not (_has_changed(held) or _was_reordered(held))


def _has_changed(held: Visited) -> bool:
    changes = held.holder.changes_from(held.contents)
    return bool(changes) if held.names is None else any(name in held.names for name in changes)


def _was_reordered(held: Visited) -> bool:
    """Returns whether a dict's keys are in another order, which a loop over it would see."""
    return (
        type(held.holder) is Items
        and held.names is None
        and not all(map(is_, held.holder.target, held.contents))
    )


def _kind_of(held: Visited) -> str:
    """Returns the group in which an object is compared."""
    holder = held.holder
    if not held.contents and held.names is None and isinstance(holder, Items | Elements | Members):
        return "empty"
    if isinstance(holder, Items | Globals):
        return "dict"
    if type(holder) is Elements:
        return "list"
    if getattr(holder, "names", ()) == modules.TENSOR_HOOKS:
        return "hooks"
    return "cell" if "cell_contents" in held.contents else "other"
