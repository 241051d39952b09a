"""Keeping ordinary tensors tied to one whose memory they shared before it became live.

An alias that lies within the live tensor, such as one from an earlier `state_dict()`, becomes a
live view of it. One that reaches beyond it, such as the vector of `vector_to_parameters`, cannot:
it stays usable until the live tensor is written, and is refused from then on.
"""

from __future__ import annotations

import gc
import math
import traceback
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from shardir.eager.live.origins import MemoryOrigin, is_ordinary, take_origins
from shardir.eager.live.storage import Ref, Storage, Write
from shardir.eager.live.tensor import LiveTensor, live, ref_of, turn_into
from shardir.frontend.tracing.model_tensors import Extent
from shardir.frontend.tracing.sources import error_here
from shardir.interop.private import subclasses, swapping
from shardir.interop.private import tracing as internals
from shardir.interop.private.tensor_meta import Meta
from shardir.runtime.shards import Shards

_overlaps: list[_Overlap] = []


def follow_aliases() -> None:
    """Finds and ties the aliases of the tensors that have become live since the last call.

    It does not communicate.
    """
    if _overlaps:
        _overlaps[:] = [overlap for overlap in _overlaps if overlap.follow()]
    origins = take_origins()
    if not origins:
        return
    with internals.untraced(), torch.inference_mode(False):
        users = _tensors_on([origin.memory for _, origin in origins])
        aliases = [
            _overlapping(users[swapping.memory_id(origin.memory)], origin.memory)
            for _, origin in origins
        ]
        exported = [alias for own in aliases for alias in own if _may_be_exported(alias)]
        for own, (storage, origin) in zip(aliases, origins, strict=True):
            _tie(own, storage, origin)
    if exported:
        _refuse_arrays_of(exported)


def _tensors_on(memories: Collection[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
    """Returns the other tensors that use each of these memories, by `memory_id`.

    torch keeps no list of them, so the garbage collector is asked.
    """
    wanted = set(map(swapping.memory_id, memories))
    own = set(map(id, memories))
    found: dict[int, list[torch.Tensor]] = defaultdict(list)
    for item in gc.get_objects():
        if not issubclass(type(item), torch.Tensor) or id(item) in own or not is_ordinary(item):
            continue
        key = swapping.memory_id(item)
        if key in wanted:
            found[key].append(item)
    return found


def _overlapping(tensors: Collection[torch.Tensor], memory: torch.Tensor) -> list[torch.Tensor]:
    extent = Extent.of(memory)
    return [tensor for tensor in tensors if Extent.of(tensor).overlaps(extent)]


def _tie(aliases: Collection[torch.Tensor], storage: Storage, origin: MemoryOrigin) -> None:
    """Makes each alias a live view of the storage, or else watches or refuses it."""
    if aliases and origin.version == storage.version:
        _copy_in(origin.memory, storage)
    for alias in filter(is_ordinary, aliases):
        if (view := _view_like(alias, storage, origin)) is not None:
            _keep_exported(alias, turn_into(alias, view))
        elif origin.version not in (None, storage.version):
            _refuse_from_now_on(alias)
        else:
            _overlaps.append(_Overlap(alias, storage, origin.memory))


def _view_like(alias: torch.Tensor, storage: Storage, origin: MemoryOrigin) -> torch.Tensor | None:
    """Returns a live view of the elements that `alias` shows, or None if there can be none."""
    memory = origin.memory
    if alias.dtype != memory.dtype or alias.is_conj() or alias.is_neg():
        return None
    if Meta.of(alias) == Meta.of(memory) and alias.is_leaf:
        return _base_for(alias, storage, origin)
    if not (memory.is_contiguous() and Extent.of(memory).contains(Extent.of(alias))):
        return None
    offset = alias.storage_offset() - memory.storage_offset()
    with torch.enable_grad():
        return _base_for(alias, storage, origin).as_strided(alias.shape, alias.stride(), offset)


def _base_for(alias: torch.Tensor, storage: Storage, origin: MemoryOrigin) -> torch.Tensor:
    """Returns a live tensor for all of the storage, from which the alias's view is taken.

    It shares with the memory's owner what the alias did: the gradient, the version counter, or
    neither.
    """
    owner = origin.owner and origin.owner()
    is_owners = owner is not None and ref_of(owner).storage is storage
    if owner is None or not is_owners or not swapping.share_version(origin.memory, alias):
        is_reshaped = origin.memory.numel() == math.prod(storage.shape)
        return live(
            Ref.reshaping(storage, tuple(origin.memory.shape) if is_reshaped else storage.shape)
        )
    return owner.detach() if alias.is_leaf else owner


def _refuse_from_now_on(alias: torch.Tensor) -> None:
    with internals.untraced(), torch.inference_mode(False):
        outdated = subclasses.wrapper(Outdated, Meta.of(alias), alias.device)
        _keep_exported(alias, swapping.become(alias, outdated))


def _keep_exported(alias: torch.Tensor, old: torch.Tensor) -> None:
    """Keeps the memory of `old` for as long as `alias` lives, if a NumPy array may use it.

    An array holds its memory only through the tensor that it came from, and would read freed
    memory.
    """
    if _may_be_exported(old):
        weakref.finalize(alias, id, old.untyped_storage())


def _may_be_exported(tensor: torch.Tensor) -> bool:
    """Returns whether `numpy()` may have been called: it marks a storage as not resizable."""
    return subclasses.has_memory(tensor) and not tensor.untyped_storage().resizable()


def _refuse_arrays_of(aliases: Collection[torch.Tensor]) -> None:
    """Raises if a NumPy array came from an alias that is now live.

    An array can neither follow a weight nor refuse its own use.
    """
    followers = {id(alias) for alias in aliases if isinstance(alias, LiveTensor)}
    for array in _arrays():
        source = array.base.base if isinstance(array.base, np.ndarray) else array.base
        if id(source) in followers:
            raise error_here(
                f"a NumPy array of shape {list(array.shape)} shares the memory of a tensor that "
                "is being sharded, and could not follow it; take numpy().copy() for a snapshot, "
                "or keep the tensor itself"
            )


def _arrays() -> Iterator[np.ndarray]:
    """Yields the NumPy arrays that Python objects and running functions hold.

    The garbage collector tracks neither arrays nor containers that hold only such objects, so this
    follows references.
    """
    holders = [*gc.get_objects(), *(frame.f_locals for frame, _ in traceback.walk_stack(None))]
    while held := gc.get_referents(*holders):
        yield from (item for item in held if type(item) is np.ndarray)
        holders = [item for item in held if type(item) in (dict, tuple) and not gc.is_tracked(item)]


def _copy_in(memory: torch.Tensor, storage: Storage) -> None:
    """Gives the storage what has been written to the memory.

    If that is nothing, a master weight keeps its digits.
    """
    old = storage.read()
    if memory.numel() == math.prod(storage.shape):
        memory = memory.reshape(storage.shape)
    new = Shards.cut_from(memory.detach(), old.world, old.layout)
    if not all(map(torch.equal, old.tensors.values(), new.tensors.values())):
        for copy in storage.copies:
            copy.copy_(Shards.cut_from(memory.detach(), copy.world, copy.layout))


class _Overlap:
    """Watches an ordinary tensor of which a live storage has taken over a part.

    Its writes are passed on to the storage, and the storage's first write makes it `Outdated`.
    """

    def __init__(self, alias: torch.Tensor, storage: Storage, memory: torch.Tensor) -> None:
        self._alias = weakref.ref(alias)
        self._storage = weakref.ref(storage)
        self._memory = memory
        self._version = _version_of(alias)
        storage.on_next_write.append(weakref.WeakMethod(self._end))

    def follow(self) -> bool:
        """Passes on what has been written to the alias. Returns whether both are still in use."""
        alias = self._alias()
        storage = self._storage()
        if storage is None or alias is None or isinstance(alias, Outdated | LiveTensor):
            return False
        if self._version != _version_of(alias):
            self._version = _version_of(alias)
            _copy_in(self._memory, storage)
            if storage.on_write:
                storage.on_write(Write("copy_", ()))
        return True

    def _end(self) -> None:
        if (alias := self._alias()) is not None and is_ordinary(alias):
            _refuse_from_now_on(alias)


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else subclasses.version(tensor)


class Outdated(torch.Tensor):
    """A tensor that would show old values of a weight, and so refuses every op."""

    __torch_function__ = internals.NO_TORCH_FUNCTION  # pyright: ignore[reportAssignmentType]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        raise error_here(
            "this tensor shared part of its memory with a weight that has since been sharded and "
            "changed, and it cannot follow; take it from the model again, or give the model a "
            "clone() of it"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"Outdated(size={tuple(self.shape)}, dtype={self.dtype})"
