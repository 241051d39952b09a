"""Noting the ordinary memory that a live storage has replaced, while other tensors still use it.

Finding those tensors takes a search of all objects, so `aliases.py` does one search for all notes.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import torch

from shardir.eager.live.storage import Storage
from shardir.frontend.tracing.lazy import is_lazy
from shardir.interop.private import subclasses, swapping


class MemoryOrigin(NamedTuple):
    """Ordinary memory that a storage now stands for, and whose other users are to follow it."""

    memory: torch.Tensor
    owner: ref[torch.Tensor] | None = None
    """The tensor that had the memory, and is live now."""
    version: int | None = None
    """The storage's version, if the loop runs before the search, and so may write to either."""


_origins: WeakKeyDictionary[Storage, list[MemoryOrigin]] = WeakKeyDictionary()


def note_origin(storage: Storage, origin: MemoryOrigin) -> None:
    """Remembers an origin for `take_origins`, unless no other tensor uses its memory."""
    if _is_in_use(origin):
        _origins.setdefault(storage, []).append(origin)


def take_origins() -> list[tuple[Storage, MemoryOrigin]]:
    """Returns the origins that other tensors still use, and forgets all."""
    if not _origins:
        return []
    found = [
        (storage, origin)
        for storage, own in _origins.items()
        for origin in own
        if _is_in_use(origin)
    ]
    _origins.clear()
    return found


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor has memory to share, or under `lazy_init` stands for some."""
    return subclasses.has_memory(tensor) or is_lazy(tensor)


def _is_in_use(origin: MemoryOrigin) -> bool:
    return is_ordinary(origin.memory) and swapping.has_aliases(origin.memory)
