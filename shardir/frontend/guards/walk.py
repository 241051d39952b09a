"""Walking Python objects along the names of a scope, without running any of their code."""

from __future__ import annotations

import enum
import functools
import logging
import os
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from shardir.dialects.sizes import estimate
from shardir.frontend.guards.holders import (
    Array,
    Attributes,
    ClassAttributes,
    Contents,
    Elements,
    Globals,
    Holder,
    Items,
    Members,
)
from shardir.frontend.guards.scope import Scope
from shardir.interop.numbers import kind_of
from shardir.interop.private import modules
from shardir.interop.private.sym_nodes import SYMBOLIC_TYPES, from_torch

MAX_ITEMS = 4096
"""Of a larger container, such as a data set, only the identities of the items count."""
MAX_ARRAY_BYTES = 1 << 20
"""Of a larger NumPy array, only the identity counts."""

PLAIN = (type(None), bool, int, complex, str, bytes, range, torch.dtype, torch.device, torch.Size, enum.Enum)
_TABLES: dict[type, type[Holder]] = {dict: Items, OrderedDict: Items, set: Members}
_NUMBERS = (float, np.generic)


class Path(NamedTuple):
    """How an object was reached, such as `model.layers.0.scale`."""

    parent: Path | None
    key: Any

    def __str__(self) -> str:
        if self.parent is None:
            return str(self.key)
        if self.key is None or self.key in modules.TABLES:
            return str(self.parent)
        return f"{self.parent}.{self.key}" if isinstance(self.key, str) else f"{self.parent}[{self.key!r:.40}]"


class Held(NamedTuple):
    holder: Holder
    contents: Contents
    """When the walk came by."""
    path: Path


class Walk:
    """Visits objects breadth first. Two walks with equal `tokens` met alike objects in the same order.

    The scope may grow as the walk goes on: `learn` follows more names from the objects that were met before.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope, self.names = scope, set(scope.names)
        self.objects: list[Any] = []
        self._routes: list[Path] = []
        self.index: dict[int, int] = {}
        """The position of each object, by its `id`."""
        self.held: list[Held] = []
        self.tokens: list[Any] = []
        self.paths: list[Path] = []
        """For each token."""
        self.numbers: dict[int, int | float] = {}
        """The numbers that a symbol could stand for, by the positions of their tokens."""
        self._queue: deque[tuple[Any, Path]] = deque()
        self._unread: defaultdict[str, list[tuple[Any, Path]]] = defaultdict(list)
        self._namespaces: list[tuple[Any, Path]] = []

    def visit(self, name: str, root: Any) -> None:
        self._queue.append((root, Path(None, name)))
        self._run()

    def visit_variables(self, namespace: dict[str, Any], names: Collection[str]) -> None:
        self._hold(Globals(namespace, tuple(names)), Path(None, namespace.get("__name__")))
        self._run()

    def learn(self, names: Iterable[str]) -> None:
        new = sorted(set(names) - self.names)
        self.names.update(new)
        for name in new:
            self._queue.extend(self._unread.pop(name, ()))
        for owner, path in self._namespaces if new else ():
            self._hold_namespace(owner, new, path)
        self._run()

    def path_of(self, position: int) -> Path:
        return self._routes[position]

    def restore(self) -> None:
        """Makes every object hold again what it did when the walk came by."""
        for holder, contents, _ in self.held:
            if holder.changes_from(contents):
                holder.write(contents)

    def _run(self) -> None:
        while self._queue:
            item, path = self._queue.popleft()
            self._note(self._token(item, path), path)

    def _note(self, token: Any, path: Path) -> None:
        self.tokens.append(token)
        self.paths.append(path)

    def _token(self, item: Any, path: Path) -> Any:
        kind = type(item)
        if issubclass(kind, SYMBOLIC_TYPES):  # during a trace, it stands in for a number
            item = estimate(from_torch(item))
            kind = type(item)
        if kind_of(item):
            self.numbers[len(self.tokens)] = item
        if issubclass(kind, PLAIN):
            return kind, item
        if issubclass(kind, _NUMBERS):
            return kind, repr(item)  # NaN is not equal to itself
        if id(item) in self.index:
            return "again", self.index[id(item)]
        self.index[id(item)] = len(self.objects)
        self.objects.append(item)
        self._routes.append(path)
        return self._enter(item, kind, path)

    def _enter(self, item: Any, kind: type, path: Path) -> Any:
        """Queues what an object holds, and returns what else tells it from others."""
        if kind in _TABLES and not item:  # most objects are a module's empty tables of hooks
            self.held.append(Held(_TABLES[kind](item), {}, path))
            return kind, ()
        if issubclass(kind, torch.Tensor):
            return self._enter_tensor(item, path)
        if issubclass(kind, ModuleType | type):
            return self._enter_namespace(item, path)
        if issubclass(kind, modules.OPERATORS):
            return kind, id(item)
        if kind is FunctionType:
            self._follow(path, {"defaults": item.__defaults__, "keywords": item.__kwdefaults__})
            self._follow(path, dict(zip(item.__code__.co_freevars, item.__closure__ or (), strict=True)))
            self._hold(Items(vars(item)), path, by_name=True)
            return item.__code__, id(item.__globals__)
        if kind is np.ndarray and item.nbytes <= MAX_ARRAY_BYTES and not item.dtype.hasobject:
            self._hold(Array(item), path)
            return kind, item.shape, item.dtype
        if issubclass(kind, logging.Logger) or kind.__module__.startswith("shardir."):
            self._follow(path, {None: getattr(item, "__dict__", {}).get("__wrapped__")})  # a distributed `forward`
            return kind
        is_container = self._enter_container(item, kind, path)
        return kind if self._enter_attributes(item, kind, path) or is_container else (kind, id(item))

    def _enter_tensor(self, tensor: torch.Tensor, path: Path) -> Any:
        """Its values do not count, since it is state or an input."""
        self._hold(Items(vars(tensor)), path, by_name=True)
        if not isinstance(tensor, torch.nn.Parameter) or torch.nn.parameter.is_lazy(tensor):
            return torch.Tensor, None if tensor.is_nested else tensor.shape, tensor.dtype
        self._hold(Attributes(tensor, modules.TENSOR_HOOKS), path)
        self._note(tensor.requires_grad, Path(path, "requires_grad"))
        return id(tensor), tensor.shape, tensor.dtype

    def _enter_namespace(self, owner: Any, path: Path) -> Any:
        module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
        if owner is os or module is None or self.scope.is_the_users(vars(module)):
            self._namespaces.append((owner, path))
            self._hold_namespace(owner, sorted(self.names & vars(owner).keys()), path)
            self._follow(path, dict(enumerate(getattr(owner, "__bases__", ()))))
        return owner

    def _hold_namespace(self, owner: Any, names: Iterable[str], path: Path) -> None:
        if present := tuple(name for name in names if name in vars(owner) and not name.startswith("__")):
            holder = ClassAttributes(owner, present) if isinstance(owner, type) else Globals(vars(owner), present)
            self._hold(holder, path)

    def _enter_container(self, item: Any, kind: type, path: Path) -> bool:
        if issubclass(kind, dict):
            self._hold(Items(item), path)
        elif issubclass(kind, list | deque):
            self._hold(Elements(item), path)
        elif issubclass(kind, set | frozenset):
            self._hold(Members(item), path)
        elif kind is CellType:
            self._hold(Attributes(item, ("cell_contents",)), path)
        elif (parts := _parts_of(item, kind)) is not None:
            self._follow(path, parts)
        else:
            return False
        return True

    def _enter_attributes(self, item: Any, kind: type, path: Path) -> bool:
        if kind.__module__ == "builtins" or kind is OrderedDict:
            return False
        self._queue.append((kind, Path(path, "__class__")))
        if slots := _slots_of(kind):
            self._hold(Attributes(item, slots), path, by_name=True)
        if kind.__dictoffset__:
            self._hold(Items(object.__getattribute__(item, "__dict__")), path, by_name=True)
        return bool(slots or kind.__dictoffset__) and not isinstance(item, Iterator)

    def _hold(self, holder: Holder, path: Path, *, by_name: bool = False) -> None:
        contents = holder.read()
        self.held.append(Held(holder, contents, path))
        if by_name:
            for name in contents.keys() - self.names - modules.CACHES:
                self._unread[name].append((contents[name], Path(path, name)))
            contents = {name: value for name, value in contents.items() if self._counts(name)}
        self._follow(path, contents)

    def _counts(self, name: str) -> bool:
        return name in self.names and name not in modules.CACHES

    def _follow(self, path: Path, contents: Contents) -> None:
        if len(contents) > MAX_ITEMS and path.key not in modules.TABLES:
            return self._note(hash((*map(id, contents.values()), *contents)), path)
        self._note(tuple(key if isinstance(key, PLAIN) else id(key) for key in contents), path)
        for key, value in contents.items():
            self._queue.append((value, Path(path, None if key == "cell_contents" else key)))
            if not isinstance(key, PLAIN):
                self._queue.append((key, path))


def _parts_of(item: Any, kind: type) -> Contents | None:
    """What an immutable object is made of."""
    if issubclass(kind, tuple):
        return dict(enumerate(item))
    if kind is MethodType:
        return {"__func__": item.__func__, "__self__": item.__self__}
    if kind is BuiltinMethodType:
        return {"__name__": item.__qualname__, "__self__": item.__self__}
    if issubclass(kind, functools.partial):
        return {"func": item.func, "args": item.args, "keywords": item.keywords}
    if kind in (staticmethod, classmethod):
        return {"__func__": item.__func__}
    return {"fget": item.fget} if kind is property else None


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> tuple[str, ...]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return tuple(name for own in declared for name, value in own.items() if type(value) is MemberDescriptorType)
