"""Joining several nodes. Torch's launcher starts one process on each, and the first runs the script.

Each other node opens a connection to the script for each of its workers. The script listens only
until all have come, and admits only those that show the key that it has put in the job's store.

A node also opens a lifeline, which stays idle. TCP probes only an idle connection, so that is the
one by which both ends notice that the other has fallen silent.
"""

import hmac
import json
import os
import secrets
import socket
import struct
import subprocess
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from shardir.comm.job.launch import fresh_prefix
from shardir.comm.workers.channel import Channel
from shardir.comm.workers.spawning import Worker, spawn
from shardir.support.errors import ShardirError

_GREETING = struct.Struct("!32si")
"""The job's key, and a worker's rank, or for a lifeline minus that of its node's first worker."""
_GREETING_SECONDS = 5.0
_EXIT_SECONDS = 1.0
_KEEP_ALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5}
"""With these, a node that has fallen silent is given up after 7 seconds."""


class Node(NamedTuple):
    """This node's place in a job."""

    store: Store
    position: int
    sizes: list[int]
    """The number of ranks on each node."""
    script_address: str

    @staticmethod
    def join(size: int) -> "Node":
        """Meets the other nodes, by the variables that torch's launcher has set."""
        store, position, count = next(rendezvous("env://", timeout=dist.default_pg_timeout))
        store = PrefixStore(fresh_prefix(store, position, count), store)
        store.set(f"size/{position}", str(size))
        sizes = [int(store.get(f"size/{other}")) for other in range(count)]
        return Node(store, position, sizes, os.environ["MASTER_ADDR"])

    def admit_workers(self) -> list[Worker]:
        """Returns the workers of all the other nodes, by rank. The script's node calls this."""
        key = secrets.token_bytes(32)
        ranks = range(self.sizes[0], sum(self.sizes))
        missing = {*ranks, *(-first for first in accumulate(self.sizes[:-1]))}
        channels: dict[int, Channel] = {}
        is_dual = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual else socket.AF_INET
        with socket.create_server(("", 0), family=family, dualstack_ipv6=is_dual) as listener:
            listener.settimeout(dist.default_pg_timeout.total_seconds())
            self.store.set("invitation", json.dumps([listener.getsockname()[1], key.hex()]))
            while missing:
                try:
                    connection, _ = listener.accept()
                except TimeoutError:
                    raise ShardirError(
                        f"the worker of rank {abs(min(missing))} has not come"
                    ) from None
                if (rank := rank_if_invited(connection, key)) in missing:
                    missing.remove(rank)
                    channels[rank] = Channel(_tuned(connection))
                else:
                    connection.close()
        return [
            Worker(rank, channels[rank], _place_of(channels[rank]), None, channels.get(-rank))
            for rank in ranks
        ]

    def run_workers(self) -> int:
        """Runs this node's workers to their end, and returns the status to exit with."""
        port, key = json.loads(self.store.get("invitation"))
        first = sum(self.sizes[: self.position])

        def connect(rank: int) -> socket.socket:
            connection = socket.create_connection((self.script_address, port))
            connection.sendall(_GREETING.pack(bytes.fromhex(key), rank))
            return _tuned(connection)

        lifeline = Channel(connect(-first))
        processes = []
        for local_rank in range(self.sizes[self.position]):
            with connect(first + local_rank) as connection:
                processes.append(spawn(connection, first + local_rank, local_rank))
        while any(process.poll() is None for process in processes):
            if lifeline.wait(0.1):
                break
        return int(any([_status_of(process) for process in processes]))


def _status_of(process: subprocess.Popen[bytes]) -> int:
    """Returns how a worker has ended, and kills one that is not about to."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    process.kill()
    return process.wait()


def _place_of(channel: Channel) -> str:
    return f"on {channel.socket.getpeername()[0].removeprefix('::ffff:')}"


def rank_if_invited(connection: socket.socket, key: bytes) -> int:
    """Returns the rank that a new connection claims, or 0 unless it soon shows the key."""
    connection.settimeout(_GREETING_SECONDS)
    try:
        with connection.makefile("rb") as file:
            shown, rank = _GREETING.unpack(file.read(_GREETING.size))
    except (OSError, struct.error):
        return 0
    return rank if hmac.compare_digest(shown, key) else 0


def _tuned(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
