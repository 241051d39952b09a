"""Finding the objects behind a running frame, without running any of their code."""

import gc
import inspect
from collections.abc import Iterable, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from shardir.interop.private import modules

UNKNOWN: Any = object()
"""Stands for an object that only running some code could find."""


def object_at(frame: FrameType, route: Sequence[str]) -> Any:
    """Returns the value of `variable.attribute...` in a frame, or else `UNKNOWN`."""
    if not route:
        return UNKNOWN
    item = frame.f_locals.get(route[0], frame.f_globals.get(route[0], UNKNOWN))
    for name in route[1:]:
        item = _attribute(item, name)
    return UNKNOWN if inspect.isdatadescriptor(item) else item


def _attribute(owner: Any, name: str) -> Any:
    if issubclass(type(owner), torch.nn.Module):
        for table in (vars(owner)[table] for table in modules.TABLES):
            if name in table:
                return table[name]
    if issubclass(type(owner), ModuleType):
        return getattr(owner, name, UNKNOWN)
    return inspect.getattr_static(owner, name, UNKNOWN)


def callables_of(frame: FrameType, known: Iterable[Any]) -> list[Any]:
    """Returns the objects whose call may have started a frame.

    Those are its `self`, if that is among `known`, and the functions with its code.
    """
    code = frame.f_code
    known = list(known)
    this = frame.f_locals.get("self", UNKNOWN)
    found = [
        item
        for item in known
        if item is this or (type(item) is FunctionType and item.__code__ is code)
    ]
    if found or not code.co_freevars:
        return found
    # This search is slow, but a closure has no name to find it by.
    return [item for item in gc.get_referrers(code) if type(item) is FunctionType]
