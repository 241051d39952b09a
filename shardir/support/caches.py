"""Caches whose keys hold sizes, and which would grow for as long as a loop meets new shapes.

A bound on each would have to admit all that the compile of a large model looks up. So they have
none, and are emptied together after a number of new shapes instead.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_NEW_SHAPES = 256

_clearers: list[Callable[[], None]] = []
_new_shapes = 0


def shape_cache(function: Function) -> Function:
    """`functools.cache` for a pure function of shapes or layouts."""
    cached = cache(function)
    clear_with_shape_caches(cached.cache_clear)
    return cast(Function, cached)


def clear_with_shape_caches(clear: Callable[[], None]) -> None:
    """Has `clear` called whenever the shape caches are emptied."""
    _clearers.append(clear)


def note_new_shape() -> None:
    """Counts a shape that something has been built for, and empties the caches after many.

    Call it only between steps.
    """
    global _new_shapes
    _new_shapes += 1
    if _new_shapes >= MAX_NEW_SHAPES:
        clear_shape_caches()


def clear_shape_caches() -> None:
    global _new_shapes
    _new_shapes = 0
    for clear in _clearers:
        clear()
