"""Finds the context managers that a running function may be using.

Python does not tell which object a `with` has entered. So these are all that the function names.
"""

import contextlib
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, GeneratorType
from typing import Any

_DEPTH = 3
"""How many dots a name may have, as the two in `self.errors.ignored`."""


def managers_named_in(frame: FrameType) -> Iterator[CodeType]:
    """Yields the code that would see an exception: an `__exit__`, or a `contextmanager`'s generator."""
    names = frame.f_code.co_names
    found = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    seen: set[int] = set()
    for _ in range(1 + _DEPTH):
        new = {id(each): each for each in found if id(each) not in seen}
        seen.update(new)
        yield from filter(None, map(_code_of, new.values()))
        found = [_attribute(each, name) for each in new.values() for name in names]


def _attribute(owner: object, name: str) -> Any:
    """Reads an attribute without running any code, which a trace would record."""
    found = inspect.getattr_static(owner, name, None)
    return found.__func__ if type(found) in (staticmethod, classmethod) else found


def _code_of(value: Any) -> CodeType | None:
    kind = type(value)
    if kind.__module__ == "contextlib" and (function := _attribute(value, "func")):
        return getattr(function, "__code__", None)
    if kind.__module__ == "contextlib" and type(_attribute(value, "gen")) is GeneratorType:
        return value.gen.gi_code  # once entered, it has dropped its function
    if kind is FunctionType:
        inner = inspect.unwrap(value)
        return inner.__code__ if inner is not value and inspect.isgeneratorfunction(inner) else None
    # A stack only passes on what the managers in it say, and the function names those too.
    is_stack = contextlib.ExitStack is value or contextlib.ExitStack is kind
    return None if is_stack else getattr(_attribute(value, "__exit__"), "__code__", None)
