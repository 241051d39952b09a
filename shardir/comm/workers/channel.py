"""The socket between the script and one worker."""

import os
import select
import socket
import struct
import weakref
from contextlib import suppress

HANG_UP = select.POLLHUP | select.POLLERR | getattr(select, "POLLRDHUP", 0)
"""The events by which `poll` tells that the other end has gone."""

_LENGTH = struct.Struct("!Q")
_MAX_QUEUED_BYTES = 1 << 20
_SPINS = 200

_open: "weakref.WeakSet[Channel]" = weakref.WeakSet()


class Channel:
    """Carries messages in order. Its methods raise an `OSError` once the other end has gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        connection.set_inheritable(False)
        self.socket = connection
        self._queued = bytearray()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        _open.add(self)

    def queue(self, message: bytes) -> None:
        """Has a message go out with the next one that is sent."""
        self._queued += _LENGTH.pack(len(message))
        if len(self._queued) + len(message) <= _MAX_QUEUED_BYTES:
            self._queued += message
        else:
            self.flush()
            self.socket.sendall(message)

    def send(self, message: bytes) -> None:
        self.queue(message)
        self.flush()

    def flush(self) -> None:
        if self._queued:
            self.socket.sendall(self._queued)
            self._queued.clear()

    def has_room(self) -> bool:
        """Returns whether the other end keeps up, so that a short message would not block."""
        writable = select.poll()
        writable.register(self.socket, select.POLLOUT)
        return bool(writable.poll(0))

    def wait(self, seconds: float | None) -> bool:
        """Returns whether a message, or the channel's end, has come within that time."""
        for _ in range(_SPINS):  # waking a process that sleeps takes longer than most waits do
            if self._readable.poll(0):
                return True
            os.sched_yield()
        milliseconds = None if seconds is None else min(max(1000 * seconds, 0), 2**31 - 1)
        return bool(self._readable.poll(milliseconds))

    def receive(self) -> bytearray:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return self._read(length)

    def hang_up(self) -> None:
        """Ends the channel at both ends, and wakes any thread that waits for it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            if not (arrived := self.socket.recv_into(rest)):
                raise ConnectionError("the other end has closed the channel")
            rest = rest[arrived:]
        return data


def _close_inherited() -> None:
    """Closes a forked child's copies, or a loader's process would hide the script's death."""
    for channel in list(_open):
        channel.socket.close()


os.register_at_fork(after_in_child=_close_inherited)
