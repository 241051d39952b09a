"""The part of a walk that enters code: modules, classes and functions."""

import enum
import re
import sys
from collections.abc import Collection, Iterable
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

import torch

from shardir.frontend.guards import trust
from shardir.frontend.guards.holders import ClassAttributes, Globals, Items
from shardir.frontend.guards.natives import is_static, native_base
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.traversal import Blind, Path, Reach, Traversal, Visited
from shardir.interop.private.builtin_lookups import SHADOWED, not_defined_in

_SPECIAL_METHODS = frozenset(
    {
        *dir(float),
        *dir(list),
        *(f"__{name}__" for name in ("call", "getattr", "get", "set", "next", "enter", "exit")),
    }
) - {"__class__", "__doc__", "__new__"}
"""The names with two underscores that user code defines, and that a guard must compare."""
_CHANGES_ON_A_GPU = re.compile("mem|Event|utilization|temperature|power|clock")
"""Matches the members of `torch.cuda` whose results change from step to step."""


class Use(enum.IntEnum):
    """Who has used a name, and on what. Each implies those before it."""

    TRUSTED = 0
    """Trusted code."""
    ON_INSTANCE = 1
    """Followed code, on an object that is no module."""
    ON_ANYTHING = 2
    """Followed code, on an object that may be a module."""


class CodeWalk(Traversal):
    """A walk that enters followed code by every name, and trusted code as far as `Reach` says."""

    def __init__(self, scope: Scope, reach: Reach) -> None:
        super().__init__(scope, reach)
        self.in_libraries: list[Visited] = []
        """Those of `held` that are the modules and classes of trusted libraries."""
        self.codes: set[int] = set()
        """The `id` of the code of each function that it has met."""
        self._namespaces: list[tuple[Any, Path, set[str]]] = []
        """Each module and class that it has met, with the set of names that count on it."""

    def learn(self, names: Iterable[str], use: Use = Use.TRUSTED) -> None:
        """Follows more names from the objects that were met before."""
        names = tuple(names)
        sets_by_use = (self.names, self.followed_names, self.module_names)
        for known in sets_by_use[: use + 1]:
            new = _public(frozenset(self._add_names(known, names)))
            if not new:
                continue
            for owner, path, wanted in self._namespaces:
                if wanted is known and (vars(owner).keys() & new or _is_followed(owner)):
                    self._hold_namespace(owner, new, path)
        self._run()

    def visit_library(
        self, name: str, namespace: dict[str, Any], variables: Collection[str]
    ) -> None:
        """Visits the global variables that trusted code has named."""
        self._hold_library(Globals(namespace, frozenset(variables)), name, Path(None, name))
        self._run()

    def _enter_function(self, function: FunctionType, path: Path) -> Any:
        """Queues a function's defaults, closure and attributes, and returns its token."""
        self.codes.add(id(function.__code__))
        is_followed = trust.is_followed(function.__globals__)
        module = str(function.__globals__.get("__name__"))
        if path.key == "fget" and module.startswith("shardir.api."):
            self.blind.append(Blind(path, "a property of the step"))
        elif not is_followed:
            self._check_purity(module, function.__code__.co_qualname, path)
        names = self.followed_names if is_followed and self.reach is Reach.USED else self.names
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        parts = {"defaults": function.__defaults__, "keywords": function.__kwdefaults__}
        self._follow(path, {name: part for name, part in parts.items() if part})
        if cells:
            self._follow(path, self._named(cells, path, names))
        self._hold(Items(vars(function)), path, names)
        return function.__code__, id(function.__globals__)

    def _enter_namespace(self, owner: Any, path: Path) -> Any:
        """Enters a module or a class."""
        is_class = isinstance(owner, type)
        is_followed = _is_followed(owner)
        may_be_called = is_class and path.key not in ("__class__", "__base__")
        if may_be_called and not issubclass(owner, BaseException):
            judged = native_base(owner) if is_followed else owner
            self._check_purity(judged.__module__, judged.__qualname__, path)
        if is_class and is_static(owner):
            return owner
        names = self.followed_names if is_class else self.module_names
        if is_followed and (is_class or self.reach is not Reach.USED):
            names = self.names
        self._namespaces.append((owner, path, names))
        self._hold_namespace(owner, _public(frozenset(names)), path)
        if self.reach is Reach.LIBRARIES and not is_followed and owner is not torch.cuda:
            self._hold_library(_holder_of(owner, self.scope.names), _module_name(owner), path)
        if is_class:
            self._queue.extend((base, Path(path, "__base__")) for base in owner.__bases__)
        return owner

    def _hold_namespace(self, owner: Any, names: frozenset[str], path: Path) -> None:
        if owner is torch.cuda:  # all else in it only describes or selects a device
            names = frozenset(filter(_CHANGES_ON_A_GPU.search, names))
        self._hold(_holder_of(owner, names), path)
        if not _is_followed(owner):
            self.in_libraries.append(self.held[-1])

    def _hold_library(self, holder: Globals, module: str, path: Path) -> None:
        """Holds those members of a trusted module or class that users are known to change.

        Of torch only the code counts, which users patch. Its data are caches and counters.
        """
        package = trust.package_of(module)
        if package in trust.MODEL_LIBRARIES:
            counts = _is_setting
        elif package == "torch":
            counts = _is_code
        else:
            return
        names = frozenset(name for name, value in holder.read().items() if counts(value))
        holder.names = _public(names)
        if holder.names:
            self._hold(holder, path)

    def _check_purity(self, module: str, name: str, path: Path) -> None:
        if not trust.is_pure(module, name):
            self.blind.append(Blind(path, ""))


def _holder_of(owner: Any, names: frozenset[str]) -> Globals:
    if isinstance(owner, type):
        return ClassAttributes.of(owner, names)
    if not names.isdisjoint(SHADOWED):
        names -= not_defined_in(vars(owner))
    return Globals(vars(owner), names)


def _module_name(owner: Any) -> str:
    return str(owner.__module__ if isinstance(owner, type) else vars(owner).get("__name__"))


def _is_followed(owner: Any) -> bool:
    module = sys.modules.get(_module_name(owner)) if isinstance(owner, type) else owner
    return trust.is_followed(vars(module)) if module else not trust.is_trusted(_module_name(owner))


def _is_setting(value: object) -> bool:
    """Returns whether a member of a model library counts.

    Sets do not. They note what the library has done already, such as the warnings given.
    """
    return type(value) is not set


def _is_code(value: object) -> bool:
    """Returns whether a member of torch is a function, or a module that layers call into."""
    if issubclass(type(value), ModuleType):
        return _module_name(value) in ("torch", "torch.nn", "torch.nn.functional")
    return callable(value) and not isinstance(value, type)


@lru_cache(maxsize=8)
def _public(names: frozenset[str]) -> frozenset[str]:
    """Returns the names without Python's own bookkeeping, such as `__dict__` and `__spec__`."""
    return frozenset(
        name for name in names if not name.startswith("__") or name in _SPECIAL_METHODS
    )
