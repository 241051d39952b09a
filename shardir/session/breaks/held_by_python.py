"""Counts the memory of the tensors that a broken call's Python has made, or passed to its parts."""

import weakref
from collections.abc import Generator
from contextlib import contextmanager, nullcontext
from typing import TypeGuard

import torch

from shardir.eager.live.tensor import LiveTensor, ref_of
from shardir.interop import trees
from shardir.interop.private import tracing as internals


class HeldByPython:
    """The bytes on one rank of the tensors that it has been shown, for as long as they live."""

    def __init__(self) -> None:
        self.bytes = 0
        self.most = 0
        """The highest that `bytes` has been since a caller last set this."""
        self.largest = 0
        """The size of the largest result of one of Python's own ops."""
        self._storages: dict[int, weakref.finalize[..., torch.UntypedStorage]] = {}
        self._is_watching = False

    @contextmanager
    def watching(self) -> Generator[None]:
        """Counts the results of the block's ops."""
        was_watching = self._is_watching
        self._is_watching = True
        try:
            with nullcontext() if was_watching else internals.Observer(self._add_results):
                yield
        finally:
            self._is_watching = was_watching

    @contextmanager
    def not_watching(self) -> Generator[None]:
        """Leaves out the ops of a program, whose memory is predicted."""
        was_watching = self._is_watching
        self._is_watching = False
        try:
            with internals.unobserved() if was_watching else nullcontext():
                yield
        finally:
            self._is_watching = was_watching

    def add(self, tensors: object) -> int:
        """Counts the tensors in a container, and returns the size of the largest that is new."""
        shards = map(_first_shard, trees.tensors_in(tensors))
        return max((self._add_shard(each) for each in shards if _has_memory(each)), default=0)

    def _add_results(self, results: object) -> None:
        self.largest = max(self.largest, self.add(results))

    def _add_shard(self, shard: torch.Tensor) -> int:
        storage = shard.untyped_storage()
        if id(storage) in self._storages:
            return 0
        size = storage.nbytes()
        self._storages[id(storage)] = weakref.finalize(storage, self._free, id(storage), size)
        self.bytes += size
        self.most = max(self.most, self.bytes)
        return size

    def _free(self, key: int, size: int) -> None:
        del self._storages[key]
        self.bytes -= size


def _has_memory(value: object) -> TypeGuard[torch.Tensor]:
    return type(value) is torch.Tensor and value.layout == torch.strided


def _first_shard(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns what this process's first rank holds of a tensor, or None for the model's state."""
    if not isinstance(tensor, LiveTensor):
        return tensor
    storage = ref_of(tensor).storage
    return None if storage.on_write else storage.unsettled_copy.first
