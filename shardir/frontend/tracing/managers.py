"""Finds the context managers that a running function may be using.

Python does not tell which object a `with` has entered. So these are all that the function names.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

_DEPTH = 3
"""How many dots a name may have, as the two in `self.errors.ignored`."""


def managers_named_in(frame: FrameType) -> list[CodeType]:
    """Returns the code that would see an exception: each `__exit__`, and each manager's generator.

    The managers that such a generator names are among them.
    """
    names = frame.f_code.co_names
    named = _reached([*frame.f_locals.values(), *map(frame.f_globals.get, names)], names)
    handlers = [function for value in named for function in _handlers_of(value)]
    for outer in filter(inspect.isgeneratorfunction, list(handlers)):
        names = outer.__code__.co_names
        named = _reached(map(outer.__globals__.get, names), names)
        handlers += [function for value in named for function in _handlers_of(value)]
    return [function.__code__ for function in handlers]


def _reached(roots: Iterable[Any], names: Sequence[str]) -> list[Any]:
    """Returns some objects, and all that these names lead to from them."""
    found = latest = {id(each): each for each in roots}
    for _ in range(_DEPTH):
        attributes = (_attribute(each, name) for each in latest.values() for name in names)
        latest = {id(each): each for each in attributes if id(each) not in found}
        found = found | latest
    return list(found.values())


def _attribute(owner: object, name: str) -> Any:
    """Reads an attribute without running any code, which a trace would record."""
    children = vars(owner).get("_modules", {}) if issubclass(type(owner), torch.nn.Module) else {}
    if name in children:
        return children[name]
    found = inspect.getattr_static(owner, name, None)
    return found.__func__ if type(found) in (staticmethod, classmethod) else found


def _handlers_of(value: Any) -> list[FunctionType]:
    """Returns the functions that see an exception in a `with` of `value`, or of its result."""
    kind = type(value)
    if kind is functools.partial:
        return _handlers_of(value.func)
    if kind is FunctionType:
        inner = inspect.unwrap(value)
        return [inner] if inner is not value and inspect.isgeneratorfunction(inner) else []
    if kind.__module__ == "contextlib" and type(inner := _attribute(value, "func")) is FunctionType:
        return [inner]  # the generator of a decorator
    bases = (value if issubclass(kind, type) else kind).__mro__
    # Those of `contextlib` only pass on what a generator or another manager says.
    own = (each for each in bases if each.__module__ != "contextlib" or each is contextlib.suppress)
    exits = (vars(each).get("__exit__") for each in own)
    return [function for function in exits if type(function) is FunctionType]
