"""The control channel: short messages between all processes, on the host.

It is apart from the groups that carry tensors, so it still works when those are stuck or aborted.
"""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from shardir.comm.groups import NativeGroup, raises_peer_error
from shardir.comm.transports.gloo import GlooGroup
from shardir.comm.transports.pipes import Pipes

MESSAGE_BYTES = 512
MAX_TIMEOUT = timedelta(days=365)


class ControlChannel:
    """A series of rounds, in which each rank posts one message and gets everyone's.

    A message has `MESSAGE_BYTES`. Posting never waits, so a rank that has failed can say so and go
    on to raise.
    """

    def __init__(self, group: NativeGroup) -> None:
        self._group = group
        pipes = None
        if isinstance(group, GlooGroup):
            pipes = Pipes.open(group.index, len(group.ranks), group.all_gather_object)
        self._transport: _Transport = pipes or _AllToAll(group)
        self._posted: deque[bytes] = deque()
        self.round = 0
        """The number of the next round, which is the same on every rank."""

    @raises_peer_error
    def post(self, message: bytes) -> None:
        self.round += 1
        self._posted.append(message)
        self._transport.post(message)

    @raises_peer_error
    def collect(self, timeout: float) -> list[bytes]:
        """Returns each rank's message in the round that this rank last posted to.

        Earlier rounds are dropped. After a timeout, another call carries on with the same round.
        """
        messages: list[bytes] = []
        while self._posted:
            messages = self._transport.collect(MESSAGE_BYTES, timeout)
            messages.insert(self._group.index, self._posted.popleft())
        return messages

    def close(self) -> None:
        self._transport.close()


class _Transport(Protocol):
    """How the messages travel: `Pipes` on one node, and `_AllToAll` across nodes."""

    def post(self, message: bytes) -> None: ...

    def collect(self, size: int, timeout: float) -> list[bytes]:
        """Returns the others' messages in the oldest open round. A timeout leaves it open."""
        ...

    def close(self) -> None: ...


class _AllToAll:
    """Rounds as all-to-alls, which take one hop where gloo's all-gather goes round a ring."""

    def __init__(self, group: NativeGroup) -> None:
        self._group = group
        self._open: deque[tuple[Any, bytearray]] = deque()
        self._options = dist.AllToAllOptions()  # pyright: ignore[reportPrivateImportUsage]
        self._options.timeout = MAX_TIMEOUT  # gloo would close the group when this one passes

    def post(self, message: bytes) -> None:
        outgoing = bytearray(message * len(self._group.ranks))
        incoming = bytearray(len(outgoing))
        source = torch.frombuffer(outgoing, dtype=torch.uint8)
        target = torch.frombuffer(incoming, dtype=torch.uint8)
        work = self._group.handle.alltoall_base(target, source, [], [], self._options)
        self._open.append((work, incoming))

    def collect(self, size: int, timeout: float) -> list[bytes]:
        work, incoming = self._open[0]
        work.wait(timedelta(seconds=timeout))
        self._open.popleft()
        others = (index for index in range(len(self._group.ranks)) if index != self._group.index)
        return [bytes(incoming[index * size : (index + 1) * size]) for index in others]

    def close(self) -> None:
        # Without an abort, gloo's thread would wait for the round, and the process for that thread.
        if self._open:
            self._group.abort()
        for work, _ in self._open:
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=1))
