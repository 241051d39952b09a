"""The process groups of the script and its workers. Both sides use this file."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import TCPStore  # pyright: ignore[reportPrivateImportUsage]
from torch.distributed.distributed_c10d import Store

from shardir.comm.connections.linked_comm import LinkedComm
from shardir.comm.connections.links import GroupKey, Links, backend_for
from shardir.comm.groups import UNKNOWN_COUNT, NativeGroup, PeerError
from shardir.comm.job.launch import gpu_identity, require_a_gpu_each
from shardir.comm.workers.failures import Failure, Reply
from shardir.interop.private.distributed import HiddenDefaultGroup, abort_default_group

T = TypeVar("T")

LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.1

current: Peers | None = None
"""In a worker, its own."""


class Peers:
    """One rank's links to the others. Making it is collective, and so is opening a group.

    The script must find no default process group, or its libraries would start a parallelism of
    their own. So that group is hidden, except while others are made.
    """

    def __init__(
        self, store: Store, rank: int, size: int, device: torch.device, lost: threading.Event
    ) -> None:
        """Once `lost` is set, nothing here waits for another rank."""
        self.device = device
        self._lost = lost
        self._default = HiddenDefaultGroup()
        self._comms: dict[tuple[str, timedelta | None], LinkedComm] = {}

        def join() -> tuple[Links, NativeGroup, dict[str, str]]:
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
            links = Links()
            backends = {kind: backend_for(kind) for kind in ("cpu", device.type)}
            return links, links.host_group(), backends

        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.links, self._host, self._backends = self._connecting(join)
        if device.type == "cuda":
            require_a_gpu_each(self._host.all_gather_object(gpu_identity(device)))
        self.everyone = self.comm(device.type, None).world
        """The group by which tensors on the script's GPU reach the workers."""

    def comm(self, device_type: str, timeout: timedelta | None) -> LinkedComm:
        """Returns this rank's collectives for a type of device. The first call is collective."""
        if (device_type, timeout) not in self._comms:
            backend = self._backends[device_type]
            self._comms[device_type, timeout] = _Comm(self, backend, timeout)
        return self._comms[device_type, timeout]

    def open(self, key: GroupKey) -> NativeGroup:
        """Returns this rank's group for a key. The first call is collective."""
        if self.links.has(key):
            return self.links.group(key)
        self.vote(True)  # An abort wakes a rank that waits here, but not one in torch's rendezvous.
        return self._connecting(lambda: self.links.group(key))

    def vote(self, condition: bool) -> bool:
        return all(self._host.all_gather_object(condition))

    def attempt(self, work: Callable[[], object]) -> tuple[Reply, Exception | None]:
        """Does this rank's part of a command that may communicate, and tells how it has ended."""
        activity = self.links.activity
        activity.reset()
        try:
            value = work()
            for comm in self._comms.values():
                comm.flush()
        except Exception as error:
            failure = Failure.of(error)
            started = UNKNOWN_COUNT if failure.is_echo else activity.comparable_count()
            return Reply(None, failure, started), error
        return Reply(value, None, activity.comparable_count()), None

    def reconnect(self) -> None:
        """Mends the groups after an abort. Collective."""
        self._connecting(self.links.reconnect)

    def close(self) -> None:
        """Ends the groups, and waits for no other rank."""
        self.links.close()
        with self._default.shown(), suppress(RuntimeError):
            if self.links.uses_nccl:
                abort_default_group()
            else:
                dist.destroy_process_group()

    def _connecting(self, work: Callable[[], T]) -> T:
        """Does `work` in a thread that can be left behind, since a dead rank would never come."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                if self.device.type == "cuda":
                    torch.cuda.set_device(self.device)
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        with self._default.shown():
            threading.Thread(target=run, name="shardir-connect", daemon=True).start()
            while not wait([result], _POLL_SECONDS).done:
                if self._lost.is_set():
                    raise PeerError("a rank was lost while the groups were being made")
            return result.result()


class _Comm(LinkedComm):
    def __init__(self, peers: Peers, backend: str, timeout: timedelta | None) -> None:
        self._peers = peers
        super().__init__(peers.links, backend, timeout)
        self.world = self._open(self._key_of_all)

    def _open(self, key: GroupKey) -> NativeGroup:
        return self._peers.open(key)

    def holds_everywhere(self, condition: bool) -> bool:
        return self._peers.vote(condition)


def host_store(address: str | None) -> TCPStore:
    """Returns a new store, which other nodes reach at `address`. With None, only this node can."""
    if address is not None:
        return TCPStore(address, 0, is_master=True, wait_for_workers=False)
    listener = socket.create_server((LOOPBACK, 0))  # torch itself would listen on every interface
    port = listener.getsockname()[1]
    descriptor = listener.detach()
    return TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
    )
