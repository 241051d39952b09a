"""Shared memory between the processes of a group that all run on one node."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from shardir.comm.transports.pipes import Pipes, path_of

_GAVE_UP = b"\xff" * 4


class Mailboxes:
    """Each rank has two slots of shared memory, which all ranks can read.

    In a round, each rank writes its slot, all meet, and each reads the others'. Rounds use the two slots in turn, so
    a slot is overwritten only after everyone has come to the next meeting. Ranks meet through pipes, which also order
    the memory accesses.
    """

    def __init__(self, memory: mmap.mmap, pipes: Pipes, count: int, timeout: float) -> None:
        self.slot_bytes = _slot_bytes(count)
        self._pipes, self._timeout = pipes, timeout
        self._slots = torch.frombuffer(memory, dtype=torch.uint8).view(2, count, self.slot_bytes)
        self._views: dict[tuple[int, torch.dtype, int], tuple[torch.Tensor, ...]] = {}
        self._turn, self._written, self._broken = 0, b"", False

    @staticmethod
    def open(
        index: int, count: int, timeout: float, gather: Callable[[Any], list[Any]]
    ) -> Mailboxes | None:
        """All ranks get one, or all get None. `gather` gives every rank's value."""
        if (pipes := Pipes.open(index, count, gather)) is None:
            return None
        if (memory := _shared_memory(2 * count * _slot_bytes(count), index == 0, gather)) is None:
            pipes.close()
            return None
        return Mailboxes(memory, pipes, count, timeout)

    def slots(self, dtype: torch.dtype, size: int) -> tuple[torch.Tensor, ...]:
        """Begins a round, and gives the first `size` elements of each rank's slot."""
        self._turn ^= 1
        self._written = (size * dtype.itemsize).to_bytes(len(_GAVE_UP))
        key = (self._turn, dtype, size)
        if key not in self._views:
            with torch.inference_mode(False):
                self._views[key] = self._slots[self._turn].view(dtype)[:, :size].unbind()
        return self._views[key]

    def meet(self) -> None:
        """Each rank says how much it has written, so ranks in different collectives cannot mix up their data."""
        if self._broken:
            raise ConnectionError("an earlier collective of this group did not finish")
        self._broken = True
        self._pipes.post(self._written)
        for written in self._pipes.collect(len(self._written), self._timeout):
            if written != self._written:
                raise ConnectionError(
                    "it has failed" if written == _GAVE_UP else "it is in another collective"
                )
        self._broken = False

    def close(self) -> None:
        """Wakes the ranks that wait for this one. Closing alone would not, while a forked child holds the pipes."""
        self._broken = True
        self._pipes.post(_GAVE_UP)
        self._pipes.close()


def _slot_bytes(count: int) -> int:
    """A slot's size: small enough to stay in the cache between the rank that writes it and those that read it."""
    return min(count << 17, 1 << 20)


def _shared_memory(
    size: int, is_owner: bool, gather: Callable[[Any], list[Any]]
) -> mmap.mmap | None:
    """Anonymous shared memory, which the kernel frees with the last process, however the processes end."""
    path, memory = None, None
    with ExitStack() as cleanup:
        with suppress(OSError):
            if is_owner:
                descriptor = os.memfd_create("shardir")
                cleanup.callback(os.close, descriptor)
                os.posix_fallocate(
                    descriptor, 0, size
                )  # else a full node would be a bus error later
                path = path_of(descriptor)
        if path := gather(path)[0]:
            with suppress(OSError), open(path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
        return memory if all(gather(memory is not None)) else None
