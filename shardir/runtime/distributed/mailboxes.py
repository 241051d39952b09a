"""Shared memory between the processes of a group that all run on one node."""

from __future__ import annotations

import mmap
import os
import select
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

MAX_RANKS = 32
_SPINS = 200


class Mailboxes:
    """Each rank has two slots, which all can read, and a pipe to each other rank.

    In a round, each rank writes its slot, all meet, and each reads the others'. Rounds use the two slots in turn, so
    a slot is overwritten only after everyone has come to the next meeting. The pipes order the memory accesses, and
    close when their process dies.
    """

    def __init__(self, folder: str, index: int, count: int, timeout: float) -> None:
        self._timeout, self._turn, self._word, self._broken = timeout, 0, b"", False
        self.slot_bytes = _slot_bytes(count)
        with open(os.path.join(folder, "slots"), "r+b") as file:
            memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        self._slots = memory.view(2, count, self.slot_bytes)
        self._views: dict[tuple[int, torch.dtype, int], tuple[torch.Tensor, ...]] = {}
        peers = [peer for peer in range(count) if peer != index]
        self._inboxes = [os.open(_pipe(folder, peer, index), os.O_RDONLY | os.O_NONBLOCK) for peer in peers]
        # Opening to read as well neither waits for the reader, nor raises a signal when it has died.
        self._outboxes = [os.open(_pipe(folder, index, peer), os.O_RDWR) for peer in peers]

    @staticmethod
    def open(index: int, count: int, timeout: float, gather: Callable[[Any], list[Any]]) -> Mailboxes | None:
        """All ranks get one, or all get None. `gather` gives every rank's value."""
        folder, boxes = gather(_make_folder(count) if index == 0 else None)[0], None
        try:
            with suppress(OSError):  # as on another node, which has no such folder
                boxes = folder and Mailboxes(folder, index, count, timeout)
            return boxes if all(gather(bool(boxes))) else None
        finally:
            if folder and index == 0:
                shutil.rmtree(folder, ignore_errors=True)

    def slots(self, dtype: torch.dtype, size: int) -> tuple[torch.Tensor, ...]:
        """Begins a round, and gives the first `size` elements of each rank's slot."""
        self._turn, self._word = self._turn ^ 1, (size * dtype.itemsize).to_bytes(4)
        if (views := self._views.get(key := (self._turn, dtype, size))) is None:
            with torch.inference_mode(False):
                views = self._views[key] = self._slots[self._turn].view(dtype)[:, :size].unbind()
        return views

    def meet(self) -> None:
        """Each rank says what it has written, so ranks that fell out of step cannot silently mix up their data."""
        if self._broken:
            raise ConnectionError("an earlier collective of this group did not finish")
        self._broken = True
        for outbox in self._outboxes:
            os.write(outbox, self._word)
        for inbox in self._inboxes:
            self._await(inbox)
            if (word := os.read(inbox, len(self._word))) != self._word:
                raise ConnectionError("it is in another collective" if word else "its process has ended")
        self._broken = False

    def _await(self, inbox: int) -> None:
        poll = select.poll()
        poll.register(inbox, select.POLLIN)
        for _ in range(_SPINS):  # waking a process that sleeps takes longer than most waits do
            if poll.poll(0):
                return
            os.sched_yield()
        if not poll.poll(min(1000 * self._timeout, 2**31 - 1)):
            raise TimeoutError(f"waited for {self._timeout:g} s")


def _slot_bytes(count: int) -> int:
    """Small enough to stay in the cache between the rank that writes a slot and those that read it."""
    return min(count << 17, 1 << 20)


def _make_folder(count: int) -> str | None:
    """A folder that only this user can enter, or None if the node has no room for it."""
    if count > MAX_RANKS or os.environ.get("SHARDIR_SHARED_MEMORY") == "0" or not hasattr(os, "posix_fallocate"):
        return None
    folder = None
    try:
        folder = tempfile.mkdtemp(prefix="shardir-", dir="/dev/shm")
        with open(os.path.join(folder, "slots"), "wb") as file:
            # Else a full node would be a bus error later.
            os.posix_fallocate(file.fileno(), 0, 2 * count * _slot_bytes(count))
        for path in (_pipe(folder, a, b) for a in range(count) for b in range(count) if a != b):
            os.mkfifo(path)
    except OSError:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        return None
    return folder


def _pipe(folder: str, sender: int, receiver: int) -> str:
    return os.path.join(folder, f"{sender}-{receiver}")
