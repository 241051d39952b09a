"""Stops a trace before it takes a value from a stream, since nothing could put that back."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn


class Tripwire:
    """Takes the place of an iterator, a queue or a pipe during a trace, and calls `trip` if used.

    To other threads, and once it is no longer armed, it acts as the stream.
    """

    __slots__ = ("_is_armed", "_stream", "_thread", "_trip")

    def __init__(
        self, stream: Any, trip: Callable[[], NoReturn], is_armed: Callable[[], bool]
    ) -> None:
        self._stream = stream
        self._trip = trip
        self._is_armed = is_armed
        self._thread = threading.get_ident()

    @staticmethod
    def behind(item: Any) -> Any:
        """Returns the stream that a tripwire stands for, and any other object as it is."""
        return item._stream if type(item) is Tripwire else item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._touch(), name)

    def __iter__(self) -> Any:
        return iter(self._touch())

    def __next__(self) -> Any:
        return next(self._touch())

    def _touch(self) -> Any:
        if threading.get_ident() == self._thread and self._is_armed():
            self._trip()
        return self._stream
