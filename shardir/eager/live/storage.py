"""The memory behind a live tensor and all its views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple
from weakref import WeakMethod

import torch

from shardir.comm.world import World
from shardir.dialects.dist.layout import Layout
from shardir.frontend.tracing.tape import aten
from shardir.interop.private.op_schemas import OpOverload
from shardir.interop.private.tensor_meta import Meta
from shardir.runtime.shards import Shards


class Write(NamedTuple):
    """The op and the ordinary arguments of a write to a storage, which the ranks compare."""

    op: str
    arguments: Any
    replaces_all: bool = False


class Storage:
    """The value that a live tensor and its views share, in `dtype` as its users see it.

    `copies` hold it, the most precise first: a parameter with a master weight has two. The shards
    are either the storage's own, or a step's state.
    """

    moves: ClassVar[int] = 0
    """Counts how often any storage has got other shards.

    While it stands, bindings need no check.
    """

    def __init__(self, copies: Sequence[Shards], dtype: torch.dtype | None = None) -> None:
        self._copies = tuple(copies)
        self.dtype = dtype or copies[0].dtype
        self.world = copies[0].world
        self.shape = copies[0].layout.shape
        self.version = 0
        """Counts the writes."""
        self.on_write: Callable[[Write], None] | None = None
        """Called after each write, if the copies are a step's state."""
        self.on_next_write: list[WeakMethod[Callable[[], None]]] = []
        """Called once, at the next write."""
        self.home: tuple[World, Layout] | None = None
        """Where the value lay before `.to()` took it to another device.

        There each process holds it whole.
        """
        self.unsettled: Callable[[], None] | None = None
        """Work that was put off, such as a gradient's reduction.

        It is done, collectively, when the value is needed.
        """

    @property
    def copies(self) -> tuple[Shards, ...]:
        """The copies, after any work that was put off. Reading them may be collective."""
        if self.unsettled:
            self.unsettled()
        return self._copies

    @copies.setter
    def copies(self, copies: tuple[Shards, ...]) -> None:
        self._copies = copies
        self.world = copies[0].world
        Storage.moves += 1

    @property
    def best(self) -> Shards:
        """The most precise copy."""
        return self.copies[0]

    @property
    def unsettled_copy(self) -> Shards:
        """The best copy as it is before the work that was put off."""
        return self._copies[0]

    def settle(self) -> None:
        """Does any work that was put off. Collective if there is some."""
        if self.unsettled:
            self.unsettled()

    @property
    def precise_dtype(self) -> torch.dtype:
        """The dtype that writes compute in, so that a master weight keeps its extra digits."""
        return torch.promote_types(self.dtype, self.best.dtype)

    def copy_for(self, dtype: torch.dtype | None = None) -> Shards:
        """Returns the copy that has `dtype`, by default the storage's, or else the best."""
        dtype = dtype or self.dtype
        copies = self.copies
        if len(copies) == 1:
            return copies[0]
        return next((copy for copy in copies if copy.dtype == dtype), copies[0])

    def read(self, dtype: torch.dtype | None = None) -> Shards:
        """Returns the value in `dtype`.

        The shards are the storage's own unless they need a cast.
        """
        return self.copy_for(dtype).cast(dtype or self.dtype)

    def write(self, value: Shards, how: Write) -> None:
        """Sets every copy to `value`, which may be what `read` gave, changed in place."""
        for copy in self.copies:
            if copy is not value:
                copy.copy_(value)
        self.count_write()
        if self.on_write:
            self.on_write(how)

    def count_write(self) -> None:
        """Notes that the value has changed, as it also does when a program writes the shards."""
        self.version += 1
        while self.on_next_write:
            if notify := self.on_next_write.pop()():
                notify()

    def move_out(self) -> None:
        """Takes shards of its own, since the state that held it is about to get another value."""
        self.copies = (self.best.clone(),)
        self.on_write = None


class View(NamedTuple):
    """`op(tensor, *args, **kwargs)`, or item `which` of that if the op returns a list."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    which: int | None = None


class Ref(NamedTuple):
    """What a live tensor stands for: a storage, seen through some views."""

    storage: Storage
    views: tuple[View, ...]
    meta: Meta

    @staticmethod
    def to_all_of(storage: Storage) -> Ref:
        return Ref(storage, (), Meta.dense(storage.shape, storage.dtype))

    @staticmethod
    def reshaping(storage: Storage, shape: tuple[int, ...]) -> Ref:
        """Returns a ref to all of a storage, in another shape."""
        views = (View(aten.view.default, (shape,), {}),) if shape != storage.shape else ()
        return Ref(storage, views, Meta.dense(shape, storage.dtype))

    @property
    def is_all(self) -> bool:
        """Whether it shows every element of the storage, in order, whatever its shape."""
        return all(view.op is aten.view.default for view in self.views)

    def view_of(self, base: torch.Tensor) -> torch.Tensor:
        """Returns the same views of `base`, an ordinary tensor that stands for the storage."""
        start = base.storage_offset()
        for op, args, kwargs, which in self.views:
            if op is aten.as_strided.default and len(args) > 2:
                # Its offset counts from the start of the memory, and not from that of `base`.
                args = (*args[:2], args[2] + start)
            result = op(base, *args, **kwargs)
            base = result if which is None else result[which]
        return base
