"""Starting the workers of one node."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from shardir.comm.workers import entry
from shardir.comm.workers.channel import Channel

ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
"""The variables that keep the process groups of a single node off the network."""

_EXIT_SECONDS = 1.0


class Worker(NamedTuple):
    """The script's end of one worker."""

    rank: int
    channel: Channel
    place: str
    """Tells a user where to find it, as in "process 4312" or "on node3"."""
    process: subprocess.Popen[bytes] | None = None
    """None for one on another node."""
    lifeline: Channel | None = None
    """For the first worker of another node, a connection to that node that carries nothing."""

    @property
    def sockets(self) -> list[socket.socket]:
        return [channel.socket for channel in (self.channel, self.lifeline) if channel]

    def __str__(self) -> str:
        return f"the worker of rank {self.rank} ({self.place})"

    def fate(self) -> str:
        """Says how the worker has ended, once its channel has closed."""
        status = None
        with suppress(subprocess.TimeoutExpired):
            status = self.process and self.process.wait(_EXIT_SECONDS)
        if status is None:
            return f"{self} has died, or can no longer be reached"
        if status >= 0:
            return f"{self} has exited with the status {status}"
        hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
        return f"{self} was killed by {signal.Signals(-status).name}{hint}"


def local_workers(count: int) -> list[Worker]:
    """Starts the ranks from 1 to `count`. Their channels have no address, so no one else has one."""
    workers = []
    for rank in range(1, count + 1):
        ours, theirs = socket.socketpair()
        with theirs:
            process = spawn(theirs, rank, local_rank=rank)
        workers.append(Worker(rank, Channel(ours), f"process {process.pid}", process))
    return workers


def spawn(connection: socket.socket, rank: int, local_rank: int) -> subprocess.Popen[bytes]:
    """Starts a worker that serves `connection`. It ends by itself when that closes."""
    descriptor = connection.fileno()
    arguments = [str(descriptor), str(rank), str(local_rank)]
    path = os.pathsep.join(folder or os.getcwd() for folder in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", entry.__name__, *arguments],
        env={**os.environ, "PYTHONPATH": path, "SHARDIR_PROGRESS": "0"},
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        start_new_session=True,  # Ctrl-C is for the script alone
    )
