"""Sorts the classes that are written in C into those that never change, streams, and the rest."""

import datetime
import decimal
import enum
import functools
import gc
import io
import operator
import queue
import re
import socket
import threading
import types
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.queues import Queue as ProcessQueue
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from shardir.frontend.guards.hidden_state import RandomState
from shardir.frontend.guards.holders import Contents
from shardir.frontend.guards.trust import package_of

PLAIN = (
    type(None),
    bool,
    int,
    complex,
    str,
    bytes,
    range,
    torch.dtype,
    torch.device,
    torch.Size,
    enum.Enum,
)
"""The types that are compared by value. `float` is apart, since NaN is not equal to itself."""

_DESCRIPTORS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_CONSTANT = (
    *_DESCRIPTORS,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.CodeType,
    types.GenericAlias,
    types.UnionType,
    types.EllipsisType,
    types.NotImplementedType,
    BaseException,
    operator.itemgetter,
    re.Pattern,
    decimal.Decimal,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    datetime.tzinfo,
    np.dtype,
)
"""The types that keep nothing in C that can change."""
_CHANGING_IN_TORCH = re.compile(
    "Script(Object|Module|List|Dict|Method)|Storage|Event|Store|Future|Work"
)
"""Matches the names of torch's classes that do. Its other classes count as constant."""
_VIEWS = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_PARTS = {
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
}
"""The immutable wrappers, each with the attributes that it is made of."""
_FUNCTION_KINDS = (
    "cython_function_or_method",
    "fused_cython_function",
    "ufunc",
    "_ArrayFunctionDispatcher",
)
_QUEUES = (queue.Queue, queue.SimpleQueue, ProcessQueue, Connection, socket.socket)


@functools.lru_cache(maxsize=4096)
def native_base(kind: type) -> type:
    """Returns the nearest base of a class that is written in C, which is `object` for most."""
    return next(base for base in kind.__mro__ if _is_native(base))


def is_static(kind: type) -> bool:
    """Returns whether a class is compiled in, so that nothing can be assigned to it."""
    return not kind.__flags__ & (1 << 9)  # Py_TPFLAGS_HEAPTYPE


def _is_native(kind: type) -> bool:
    """Returns whether a class is written in C. Extensions make such classes at run time too."""
    if is_static(kind):
        return True
    if package_of(kind.__module__) == "typing":  # `Generic` has no state
        return False
    if getattr(vars(kind).get("__new__"), "__self__", None) is kind:
        return True
    return any(
        type(member) in _DESCRIPTORS and member.__objclass__ is kind
        for member in vars(kind).values()
    )


def is_only_attributes(kind: type) -> bool:
    """Returns whether an instance's attributes say all about it, unlike a bare `object()`'s."""
    has_attributes = bool(kind.__dictoffset__ or slots_of(kind))
    return has_attributes and native_base(kind) in (object, types.SimpleNamespace)


@functools.lru_cache(maxsize=4096)
def is_constant(kind: type) -> bool:
    """Returns whether the instances of a class keep nothing in C that can change."""
    base = native_base(kind)
    if base is object or issubclass(kind, _CONSTANT) or base.__name__ == "_tuplegetter":
        return True
    if hasattr(kind, "__members__"):  # an enum
        return True
    of_torch = [each.__name__ for each in kind.__mro__ if package_of(each.__module__) == "torch"]
    torch_bases = ("torch", "builtins", "pybind11_builtins")
    is_torchs = bool(of_torch) and package_of(base.__module__) in torch_bases
    return is_torchs and not any(map(_CHANGING_IN_TORCH.search, of_torch))


def is_stream(item: Any, kind: type) -> bool:
    """Returns whether reading from an object uses something up that cannot be put back."""
    if issubclass(kind, io.IOBase):
        return not item.closed and item.readable() and not item.seekable()
    if issubclass(kind, Iterator):
        return native_base(kind) is not object or kind.__module__ == DataLoader.__module__
    return issubclass(kind, _QUEUES)


@functools.lru_cache(maxsize=1024)
def slots_of(kind: type) -> tuple[str, ...]:
    """Returns the names of the slots that a class and its bases declare."""
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    members = (member for own in declared for member in own.items())
    return tuple(name for name, value in members if type(value) is types.MemberDescriptorType)


def parts_of(item: Any, kind: type) -> Contents | None:
    """Returns what an immutable object is made of, or None if it is of no such kind."""
    if issubclass(kind, tuple):
        return dict(enumerate(tuple.__iter__(item)))
    if kind is types.MethodType:
        is_draw = isinstance(item.__self__, RandomState.KINDS)  # the generator's state says all
        return {"__func__": item.__name__ if is_draw else item.__func__, "__self__": item.__self__}
    if issubclass(kind, types.BuiltinMethodType | types.MethodWrapperType) and _is_bound(item):
        return {"__name__": item.__qualname__, "__self__": item.__self__}
    if issubclass(kind, _VIEWS):
        return {None: gc.get_referents(item)[0]}
    names = next((names for base, names in _PARTS.items() if issubclass(kind, base)), None)
    return None if names is None else {name: getattr(item, name) for name in names}


def _is_bound(function: Any) -> bool:
    """Returns whether a function written in C is an object's method, and no module's member."""
    owner = function.__self__
    if isinstance(owner, types.ModuleType | None):
        return False
    return not re.match("PyCapsule|pybind11", type(owner).__name__)


def referent_of(reference: Any, kind: type) -> Any:
    """Returns what a weak reference or a weak proxy stands for, or None if that is gone."""
    if issubclass(kind, weakref.ReferenceType):
        return weakref.ReferenceType.__call__(reference)
    try:
        return reference.__sizeof__.__self__
    except ReferenceError:
        return None
    except AttributeError:  # of a class, that method is unbound
        return reference.__mro__[0]


def has_own_dict(kind: type) -> bool:
    """Returns whether the `__dict__` of an instance can be read without its class's help."""
    return not issubclass(kind, threading.local) and any(
        "__dict__" in vars(base) for base in kind.__mro__
    )


def function_name(item: Any, kind: type) -> tuple[str, str] | None:
    """Returns the module and the name of a function written in C, or None for any other object."""
    if not issubclass(kind, types.BuiltinFunctionType) and kind.__name__ not in _FUNCTION_KINDS:
        return None
    module = getattr(item, "__module__", None)
    if not module:
        owner = getattr(item, "__self__", None)
        module = getattr(owner, "__name__", None)
    if module is None and kind is types.BuiltinFunctionType:
        module = "builtins"  # a static method, such as `torch.ones` or `str.maketrans`
    return module or kind.__module__, item.__name__
