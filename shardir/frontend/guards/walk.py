"""Walking Python objects along the names of a scope, without running any of their code."""

import io
import logging
import os
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from shardir.dialects.sizes import estimate
from shardir.frontend.guards import natives, trust
from shardir.frontend.guards.code_walk import CodeWalk
from shardir.frontend.guards.hidden_state import Cached, FilePosition, holder_of
from shardir.frontend.guards.holders import Attributes, Elements, Holder, Items, Members
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.traversal import Blind, Path, Reach, Visited
from shardir.interop.numbers import kind_of
from shardir.interop.private import modules
from shardir.interop.private.sym_nodes import SYMBOLIC_TYPES, from_torch

_TABLES: dict[type, type[Holder]] = {dict: Items, OrderedDict: Items, set: Members}
_ATOMS = frozenset(natives.PLAIN)
_VALUES = (*natives.PLAIN, float)
_WITHOUT_METHODS = frozenset({"builtins", "abc", "typing", "types", "argparse"})
"""The modules of base classes, such as `ABC`, whose code reads no attribute of the user's."""
_LEVEL_QUERIES = ("isEnabledFor", "getEffectiveLevel")


class Walk(CodeWalk):
    """A walk that knows each kind of object that can be compared in full.

    `_enter` chooses by the object's type. An object of any other kind is noted in `blind`.
    """

    def __init__(self, scope: Scope, reach: Reach) -> None:
        super().__init__(scope, reach)
        self.numbers: dict[int, int | float] = {}
        """The numbers that a symbol could stand for, by the positions of their tokens."""
        self.streams: list[tuple[Any, Path]] = []
        """Each iterator, queue or the like that was met, once for each place that has it."""
        self.instances: list[Any] = []
        """The objects that have a `__dict__`."""
        self._stream_ids: set[int] = set()

    def _token(self, item: Any, path: Path) -> Any:
        kind = type(item)
        if issubclass(kind, SYMBOLIC_TYPES):  # during a trace, it stands in for a number
            item = estimate(from_torch(item))
            kind = type(item)
        if kind_of(item):
            self.numbers[len(self.tokens)] = item
        if kind in _ATOMS:
            return kind, item
        if kind is float or (issubclass(kind, np.generic) and kind is not np.void):
            return kind, repr(item)  # NaN is not equal to itself
        if kind is FunctionType and item.__code__.co_filename.startswith(trust.OWN_FOLDER):
            # A trace may have put this wrapper in the original's place.
            item = getattr(item, "__wrapped__", item)
        if id(item) in self.index:
            if id(item) in self._stream_ids:
                self.streams.append((item, path))
            return "again", self.index[id(item)]
        self._register(item, path)
        return self._enter(item, type(item), path)

    def _enter(self, item: Any, kind: type, path: Path) -> Any:
        """Queues what a newly met object holds, and returns its token."""
        if kind in _TABLES and not item:  # most objects are a module's empty tables of hooks
            self.held.append(Visited(_TABLES[kind](item), {}, path))
            return kind, ()
        if issubclass(kind, torch.Tensor):
            return self._enter_tensor(item, path)
        if issubclass(kind, ModuleType | type):
            return self._enter_namespace(item, path)
        if kind is FunctionType:
            return self._enter_function(item, path)
        if issubclass(kind, modules.OPERATORS) or _needs_no_guard(item):
            return kind, id(item)
        if issubclass(kind, logging.Logger):
            return self._enter_logger(item, path)
        if str(kind.__module__).startswith("shardir."):
            return self._enter_own(item, kind, path)
        is_known = self._enter_container(item, kind, path) or self._enter_native(item, kind, path)
        if kind is not Cached.KIND:
            self._enter_attributes(item, kind, path)
        if issubclass(kind, _VALUES):
            return kind, item
        return kind if is_known else (kind, id(item))

    def _enter_tensor(self, tensor: torch.Tensor, path: Path) -> Any:
        """Enters a tensor. Its values do not count, since it is state or an input."""
        self._hold(Items(vars(tensor)), path, self.names)
        if not isinstance(tensor, torch.nn.Parameter) or torch.nn.parameter.is_lazy(tensor):
            shape = None if tensor.is_nested else tensor.shape
            return torch.Tensor, shape, tensor.dtype, tensor.requires_grad
        self._hold(Attributes(tensor, modules.TENSOR_HOOKS), path)
        self._note(tensor.requires_grad, Path(path, "requires_grad"))
        return id(tensor), tensor.shape, tensor.dtype

    def _enter_logger(self, logger: logging.Logger, path: Path) -> Any:
        """Enters a logger. Handlers never count, and the level only if followed code asks
        for it.
        """
        self._hold(Items(vars(logger)), path, self.followed_names)
        if not self.followed_names.isdisjoint(_LEVEL_QUERIES):
            self._hold(Attributes(logger, ("level", "disabled", "parent")), path)
            self._hold(Attributes(logger.manager, ("disable",)), path)
        return type(logger)

    def _enter_own(self, item: Any, kind: type, path: Path) -> Any:
        """Enters one of shardir's own objects.

        A distributed `forward` counts as the original, and a step by its public attributes.
        """
        attributes = getattr(item, "__dict__", {})
        if "__wrapped__" in attributes:
            self._follow(path, {None: attributes["__wrapped__"]})
        elif kind.__module__.startswith("shardir.api."):
            public = [name for name in attributes if not name.startswith("_")]
            self._hold(Attributes(item, public), path, self.followed_names)
            self._queue.append((kind, Path(path, "__class__")))
        return kind

    def _enter_container(self, item: Any, kind: type, path: Path) -> bool:
        """Enters what holds other objects, and returns whether `item` is such a thing."""
        if item is sys.modules:
            self.blind.append(Blind(path, ""))
        elif issubclass(kind, dict):
            self._hold(Items(item), path)
            if issubclass(kind, defaultdict):
                self._hold(Attributes(item, ("default_factory",)), path)
        elif issubclass(kind, list | deque):
            self._hold(Elements(item), path)
        elif issubclass(kind, set | frozenset):
            self._hold(Members(item), path)
        elif kind is CellType:
            self._hold(Attributes(item, ("cell_contents",)), path)
        elif issubclass(kind, (*weakref.ProxyTypes, weakref.ReferenceType)):
            referent = natives.referent_of(item, kind)
            queue = self._queue if _outlives_guards(referent) else self._last
            queue.append((referent, Path(path, None)))
        elif (parts := natives.parts_of(item, kind)) is not None:
            self._follow(path, parts)
        else:
            return issubclass(kind, _VALUES)
        return True

    def _enter_native(self, item: Any, kind: type, path: Path) -> bool:
        """Enters what an object keeps in C, and returns whether an equal one could replace it."""
        if natives.is_stream(item, kind):
            self._stream_ids.add(id(item))
            self.streams.append((item, path))
        elif natives.is_only_attributes(kind):
            return True
        elif kind is Cached.KIND:
            if not trust.is_trusted(getattr(item, "__module__", None)):
                self._hold(Cached(item), path)
        elif holder := holder_of(item, kind):
            self._hold(holder, path)
            return True
        elif name := natives.function_name(item, kind):
            self._check_purity(*name, path)
        elif not natives.is_constant(kind):
            self._note_opaque(item, kind, path)
        return False

    def _note_opaque(self, item: Any, kind: type, path: Path) -> None:
        """Notes an object that cannot be compared. A file is at least rewound after the trace."""
        if issubclass(kind, io.IOBase) and not item.closed and item.readable():
            self._hold(FilePosition(item), path)
        if issubclass(kind, np.ndarray) and not item.dtype.hasobject:
            what = f"an array of {item.nbytes / 2**20:,.0f} MB"
        else:
            what = f"of type {kind.__name__}"
        self.blind.append(Blind(path, what))

    def _enter_attributes(self, item: Any, kind: type, path: Path) -> None:
        """Enters an instance's class, its slots and its `__dict__`."""
        if not natives.is_static(kind):
            self._queue.append((kind, Path(path, "__class__")))
        if slots := natives.slots_of(kind):
            self._hold(Attributes(item, slots), path, self._names_for(kind))
        if kind.__dictoffset__ and kind is not OrderedDict and natives.has_own_dict(kind):
            self.instances.append(item)
            attributes = object.__getattribute__(item, "__dict__")
            self._hold(Items(attributes), path, self._names_for(kind))

    def _names_for(self, kind: type) -> set[str] | None:
        """Returns the names of the attributes that count on an instance, or None if all do."""
        may_rename_attributes = type(kind.__getattribute__) is FunctionType
        if kind in self.scope.whole or may_rename_attributes:
            return None
        if self.reach is not Reach.USED:
            return self.names
        origins = {base.__module__ for base in kind.__mro__} - _WITHOUT_METHODS
        return self.names if any(map(trust.is_trusted, origins)) else self.followed_names


def _needs_no_guard(item: Any) -> bool:
    """Returns whether an object's state is guarded in another way, or changes no result.

    The watch sees each read of the environment, and a program draws its own random numbers.
    """
    exempt = (os.environ, torch.default_generator, sys.stdout, sys.stderr)
    return any(item is other for other in exempt)


def _outlives_guards(referent: Any) -> bool:
    """Returns whether a guard can hold a weak reference's target without prolonging its life."""
    if isinstance(referent, type | ModuleType | None):
        return True
    return str(type(referent).__module__).startswith("shardir.")
