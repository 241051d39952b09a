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
"""What a rank that closes its mailboxes posts in place of the number of bytes written."""


class Mailboxes:
    """Two slots of shared memory for each rank of a group, which all ranks can read.

    In a round, each rank writes its slot, all meet, and each reads the others'. Rounds use the two
    slots in turn, so a slot is overwritten only after everyone has come to the next meeting. Ranks
    meet through pipes, which also order the memory accesses.
    """

    def __init__(self, memory: mmap.mmap, pipes: Pipes, count: int, timeout: float) -> None:
        self.slot_bytes = _slot_bytes(count)
        self._pipes = pipes
        self._timeout = timeout
        self._slots = torch.frombuffer(memory, dtype=torch.uint8).view(2, count, self.slot_bytes)
        self._views: dict[tuple[int, torch.dtype, int], tuple[torch.Tensor, ...]] = {}
        self._turn = 0
        self._written = b""
        self._broken = False

    @staticmethod
    def open(
        index: int, count: int, timeout: float, gather: Callable[[Any], list[Any]]
    ) -> Mailboxes | None:
        """Returns mailboxes on all ranks, or None on all if they cannot share memory.

        It is collective. `gather` gives every rank's value.
        """
        if (pipes := Pipes.open(index, count, gather)) is None:
            return None
        size = 2 * count * _slot_bytes(count)
        if (memory := _shared_memory(size, index == 0, gather)) is None:
            pipes.close()
            return None
        return Mailboxes(memory, pipes, count, timeout)

    def slots(self, dtype: torch.dtype, size: int) -> tuple[torch.Tensor, ...]:
        """Begins a round, and gives the first `size` elements of each rank's slot."""
        self._turn ^= 1
        self._written = (size * dtype.itemsize).to_bytes(len(_GAVE_UP))
        key = (self._turn, dtype, size)
        if key not in self._views:
            with torch.inference_mode(False):  # the views are written outside that mode too
                self._views[key] = self._slots[self._turn].view(dtype)[:, :size].unbind()
        return self._views[key]

    def meet(self) -> None:
        """Waits until every rank has written its slot.

        Each says how much it has written, so ranks in different collectives cannot mix up their
        data.
        """
        if self._broken:
            raise ConnectionError("an earlier collective of this group did not finish")
        self._broken = True  # it stays so if anything below raises
        self._pipes.post(self._written)
        for written in self._pipes.collect(len(self._written), self._timeout):
            if written == _GAVE_UP:
                raise ConnectionError("a peer has failed")
            if written != self._written:
                raise ConnectionError("a peer is in another collective")
        self._broken = False

    def close(self) -> None:
        """Closes the pipes, and wakes the ranks that wait for this one."""
        self._broken = True
        # Closing alone would wake no rank while a forked child still holds the pipes.
        self._pipes.post(_GAVE_UP)
        self._pipes.close()


def _slot_bytes(count: int) -> int:
    """Returns a slot's size, small enough to stay in the cache from its writer to its readers."""
    return min(count << 17, 1 << 20)


def _shared_memory(
    size: int, is_owner: bool, gather: Callable[[Any], list[Any]]
) -> mmap.mmap | None:
    """Returns one piece of memory on all ranks, or None on all if any cannot map it.

    It has no name, so the kernel frees it with the last process, however the processes end.
    """
    path = None
    memory = None
    with ExitStack() as cleanup:
        with suppress(OSError):
            if is_owner:
                descriptor = os.memfd_create("shardir")
                cleanup.callback(os.close, descriptor)
                # On a node that is out of memory, this fails now and not with a bus error later.
                os.posix_fallocate(descriptor, 0, size)
                path = path_of(descriptor)
        if path := gather(path)[0]:
            with suppress(OSError), open(path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
        # The owner's descriptor must stay open until this gather shows that all have mapped it.
        return memory if all(gather(memory is not None)) else None
