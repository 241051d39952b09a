"""Pipes between the processes of a group that all run on one Linux node."""

from __future__ import annotations

import os
import select
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

MAX_RANKS = 32
"""A larger group gets no pipes, since each rank needs two descriptors for each other one."""

_SPINS = 200


class Pipes:
    """A pipe from each rank to each other rank.

    In a round, each rank posts one short message to all the others. The pipes have no names in any
    file system, so a killed process leaves nothing behind, and its peers see them close.
    """

    def __init__(self, inboxes: list[int], outboxes: list[int]) -> None:
        self._inboxes = inboxes
        self._outboxes = outboxes
        self._received: list[bytes] = []

    @staticmethod
    def open(index: int, count: int, gather: Callable[[Any], list[Any]]) -> Pipes | None:
        """Returns pipes on all ranks, or None on all if any cannot reach another.

        It is collective. `gather` gives every rank's value.
        """
        nodes = gather(_node())
        if count > MAX_RANKS or None in nodes or len(set(nodes)) > 1:
            return None
        peers = [peer for peer in range(count) if peer != index]
        with ExitStack() as always, ExitStack() as on_failure:
            inboxes = []
            paths = {}
            outboxes = []
            for peer in peers:
                reader, writer = os.pipe()
                on_failure.callback(os.close, reader)
                always.callback(os.close, writer)
                inboxes.append(reader)
                paths[peer] = path_of(writer)
            everyones = gather(paths)
            with suppress(OSError):  # a sandbox may hide other processes
                for peer in peers:
                    # With read access too, writing to a rank that has died is no error.
                    outboxes.append(os.open(everyones[peer][index], os.O_RDWR))
                    on_failure.callback(os.close, outboxes[-1])
            # This rank's writers must stay open until this gather shows that all have opened them.
            if not all(gather(len(outboxes) == len(peers))):
                return None
            on_failure.pop_all()
        return Pipes(inboxes, outboxes)

    def post(self, message: bytes) -> None:
        """Sends a message to every other rank. It arrives in one piece if it has at most 4 KiB."""
        for outbox in self._outboxes:
            os.write(outbox, message)

    def collect(self, size: int, timeout: float) -> list[bytes]:
        """Returns the next message of each other rank.

        After a `TimeoutError`, another call carries on with the same round.
        """
        for inbox in self._inboxes[len(self._received) :]:
            _await(inbox, timeout)
            if not (message := os.read(inbox, size)):
                raise ConnectionError("a peer's process has ended")
            self._received.append(message)
        messages = self._received
        self._received = []
        return messages

    def close(self) -> None:
        for descriptors in (self._inboxes, self._outboxes):
            while descriptors:
                os.close(descriptors.pop())


def path_of(descriptor: int) -> str:
    """Returns the path by which another process of this user can open one of our descriptors."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _node() -> tuple[str, str] | None:
    """Returns a value that is equal for processes that see each other under /proc.

    Returns None if this process cannot share memory, or has been told not to.
    """
    if os.environ.get("SHARDIR_SHARED_MEMORY") == "0" or not hasattr(os, "memfd_create"):
        return None
    try:
        if os.readlink("/proc/self") != str(os.getpid()):  # /proc belongs to another namespace
            return None
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot, os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def _await(inbox: int, timeout: float) -> None:
    """Waits until a pipe can be read or has closed, for `timeout` seconds at most."""
    poll = select.poll()
    poll.register(inbox, select.POLLIN)
    for _ in range(_SPINS):  # waking a process that sleeps takes longer than most waits do
        if poll.poll(0):
            return
        os.sched_yield()
    if not poll.poll(min(1000 * timeout, 2**31 - 1)):
        raise TimeoutError("it has sent nothing")
