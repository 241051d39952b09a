"""Holders for objects written in C whose whole state can be read, such as arrays and generators.

To guard another such type, add a holder here, and return it from `holder_of`. Subclass `Encoded` if
its state can be written as bytes, and `Holder` if it refers to other Python objects.
"""

import contextlib
import functools
import gc
import io
import pickle
import random
import threading
from contextvars import Context, ContextVar
from typing import Any

import numpy as np
import torch

from shardir.frontend.guards.holders import Contents, Holder, Items
from shardir.interop.private.tracing import untraced

MAX_BYTES = 1 << 24
"""The largest array that is compared. A larger one would cost about as much as a trace."""


class Encoded(Holder):
    """An object whose state is one string of bytes."""

    def read(self) -> Contents:
        return {"": self.encode()}

    def write(self, contents: Contents) -> None:
        self.decode(contents[""])

    def changes_from(self, before: Contents) -> Contents:
        return {} if (now := self.read()) == before else now

    def encode(self) -> bytes:
        raise NotImplementedError

    def decode(self, data: bytes) -> None:
        raise NotImplementedError


class Array(Encoded):
    """A NumPy array."""

    def encode(self) -> bytes:
        array = np.asarray(self.target)
        return array.tobytes() + repr((array.shape, array.dtype.str)).encode()

    def decode(self, data: bytes) -> None:
        array = np.asarray(self.target)
        if array.flags.writeable:
            array[...] = np.frombuffer(data, array.dtype, array.size).reshape(array.shape)


class MemoryBlock(Encoded):
    """Any other block of memory: a `bytearray`, an `array.array`, a `ctypes` value."""

    def encode(self) -> bytes:
        return memoryview(self.target).tobytes()

    def decode(self, data: bytes) -> None:
        if isinstance(self.target, bytearray):
            self.target[:] = data
        elif not (view := memoryview(self.target)).readonly:
            view.cast("B")[:] = data


class RandomState(Encoded):
    """A generator of random numbers: Python's, NumPy's or torch's."""

    KINDS = (
        random.Random,
        np.random.RandomState,
        np.random.Generator,
        np.random.BitGenerator,
        torch.Generator,
    )

    @property
    def library(self) -> str:
        if isinstance(self.target, torch.Generator):
            return "torch"
        return "Python" if isinstance(self.target, random.Random) else "NumPy"

    def encode(self) -> bytes:
        if isinstance(self.target, torch.Generator):
            with untraced():
                return self.target.get_state().numpy().tobytes()
        if isinstance(self.target, random.Random):
            return pickle.dumps(self.target.getstate())
        if isinstance(self.target, np.random.RandomState):
            return pickle.dumps(self.target.get_state(legacy=False))
        return pickle.dumps(self._bits.state)

    def decode(self, data: bytes) -> None:
        if isinstance(self.target, torch.Generator):
            with untraced():
                self.target.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        elif isinstance(self.target, random.Random):
            self.target.setstate(pickle.loads(data))
        elif isinstance(self.target, np.random.RandomState):
            self.target.set_state(pickle.loads(data))
        else:
            self._bits.state = pickle.loads(data)

    @property
    def _bits(self) -> Any:
        return getattr(self.target, "bit_generator", self.target)


class FilePosition(Encoded):
    """How far a file has been read."""

    def encode(self) -> bytes:
        # `tell` fails if the file is closed, or in the middle of a loop over its lines.
        with contextlib.suppress(OSError, ValueError):
            return str(self.target.tell()).encode()
        return b""

    def decode(self, data: bytes) -> None:
        if data and not self.target.closed:
            self.target.seek(int(data))


class Lock(Encoded):
    """Whether a lock is held, which its `repr` says for every kind of lock."""

    KINDS = (type(threading.Lock()), type(threading.RLock()))

    def encode(self) -> bytes:
        return b"free" if repr(self.target).startswith("<unlocked") else b"held"

    def decode(self, data: bytes) -> None:
        """Leaves it as it is, since it may be another thread's."""


class ThreadLocal(Holder):
    """The attributes that a `threading.local` has in the thread that asks."""

    def read(self) -> Contents:
        return dict(vars(self.target))

    def write(self, contents: Contents) -> None:
        Items(vars(self.target)).write(contents)


class ContextValue(Holder):
    """The value that a `ContextVar` has in the context that asks."""

    def read(self) -> Contents:
        try:
            return {"value": self.target.get()}
        except LookupError:
            return {}

    def write(self, contents: Contents) -> None:
        # Only the token of a `set` could unset the variable, so it gets its default instead.
        with contextlib.suppress(LookupError):
            self.target.set(contents["value"] if contents else Context().run(self.target.get))


class Cached(Holder):
    """The function and the results of a `functools.lru_cache`. It keeps what a trace adds."""

    KIND = type(functools.cache(len))

    def read(self) -> Contents:
        parts = [part for part in gc.get_referents(self.target) if part is not vars(self.target)]
        info = self.target.cache_info()
        if info.maxsize is None:
            parts = [
                item for part in parts for item in (part.values() if type(part) is dict else [part])
            ]
        else:  # its keys and results are there one by one, beside a table that orders them
            parts = [part for part in parts if not _is_table_of_links(part, info.currsize)]
        parts = [part for part in parts if not isinstance(part, type)]
        return dict(enumerate(sorted(parts, key=id)))

    def write(self, contents: Contents) -> None:
        """Leaves it as it is, since single entries cannot be taken out."""


def _is_table_of_links(part: Any, size: int) -> bool:
    return type(part) is dict and (
        not size or any(type(link).__name__ == "_lru_list_elem" for link in part.values())
    )


def holder_of(item: Any, kind: type) -> Holder | None:
    """Returns a holder for all the state that an object keeps in C, if there is one."""
    if issubclass(kind, RandomState.KINDS):
        return None if issubclass(kind, random.SystemRandom) else RandomState(item)
    if issubclass(kind, np.ndarray | np.void):
        return Array(item) if item.nbytes <= MAX_BYTES and not item.dtype.hasobject else None
    if issubclass(kind, Lock.KINDS):
        return Lock(item)
    if issubclass(kind, threading.local):
        return ThreadLocal(item)
    if issubclass(kind, ContextVar):
        return ContextValue(item)
    return MemoryBlock(item) if _is_small_buffer(item, kind) else None


def _is_small_buffer(item: Any, kind: type) -> bool:
    """Returns whether an object is a block of memory whose bytes say all about it.

    A mapped file has a position too, and a pointer's bytes say nothing of what it points to.
    """
    if issubclass(kind, io.IOBase) or hasattr(kind, "seek"):
        return False
    try:
        view = memoryview(item)
    except (TypeError, ValueError, BufferError):
        return False
    return view.nbytes <= MAX_BYTES and set(view.format).isdisjoint("&OPzZX")
