"""Ordinary memory that a live storage stands for from now on, while other tensors may still use it.

Finding those tensors takes a search, so the memory is only noted here. `aliases.py` does one search for all.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import torch

from shardir.eager.live.storage import Storage
from shardir.frontend.tracing.lazy import is_lazy
from shardir.interop.private import subclasses, swapping


class Origin(NamedTuple):
    memory: torch.Tensor
    owner: ref[torch.Tensor] | None = None
    """The tensor that had the memory, and is live now."""
    version: int | None = None
    """The storage's, if the loop gets to run before the search, and so may write to either."""


_origins: WeakKeyDictionary[Storage, list[Origin]] = WeakKeyDictionary()


def note_origin(storage: Storage, origin: Origin) -> None:
    if _is_in_use(origin):
        _origins.setdefault(storage, []).append(origin)


def take_origins() -> list[tuple[Storage, Origin]]:
    """Returns those that other tensors still use, and forgets all."""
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
    """Whether a tensor has memory that others can share, or under `lazy_init` stands for some."""
    return subclasses.has_memory(tensor) or is_lazy(tensor)


def _is_in_use(origin: Origin) -> bool:
    return is_ordinary(origin.memory) and swapping.has_aliases(origin.memory)
