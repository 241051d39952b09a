"""Telling whether two callables are the same function, as a lambda is that a loop writes anew at each turn."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType

_PLAIN = (type(None), bool, int, float, complex, str, bytes)


@dataclass(frozen=True, eq=False)
class _Identity:
    """Keeps its object alive, so that no other can take its `id`."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def function_key(value: object, outer: tuple[object, ...] = ()) -> Hashable:
    """Equal for functions with the same code, closure and defaults. Plain data goes by value, the rest by identity."""
    if type(value) in _PLAIN:
        return type(value), repr(value)
    for depth, ancestor in enumerate(outer):
        if ancestor is value:  # a function that calls itself is in its own closure
            return depth
    if (parts := _parts(value)) is None:
        return _Identity(value)
    return type(value), *(function_key(part, (*outer, value)) for part in parts)


def _parts(value: object) -> list[object] | None:
    if isinstance(value, FunctionType):
        return [value.__code__, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, CellType):
        with suppress(ValueError):  # a variable that has no value yet
            return [value.cell_contents]
        return []
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, tuple | list):
        return list(value)
    return list(value.items()) if isinstance(value, dict) else None
