"""What this process keeps for as long as its default process group lasts, and how it leaves."""

from __future__ import annotations

import atexit
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from shardir.backend.targets.cudagraphs import release_graphs
from shardir.comm.connections.links import Links
from shardir.comm.in_step.lockstep import Lockstep
from shardir.comm.job.launch import initialize
from shardir.interop.private.distributed import abort_default_group
from shardir.support.errors import ShardirError

_current: Membership | None = None


class Membership:
    """This process's part in a job: the connections and meetings that all its worlds share."""

    def __init__(self, owns_default_group: bool) -> None:
        self.pid = os.getpid()
        self.links = Links()
        self.lockstep = Lockstep(self.links)
        self._default_group = dist.group.WORLD
        self._owns_default_group = owns_default_group

    @property
    def is_current(self) -> bool:
        """Whether the default process group is still the one that this was made for."""
        return dist.is_initialized() and dist.group.WORLD is self._default_group

    def leave(self, crashed: bool) -> None:
        """Ends this process's part in the job, at exit.

        It never waits long for another rank, since a launcher restarts the job only once a process
        has ended.
        """
        release_graphs()
        is_orderly = not crashed and not self.links.is_aborted
        if self.links.uses_nccl and is_orderly and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        # This precedes the close, since its wait lets the network deliver what this rank has sent.
        problem = self.lockstep.announce_exit(is_orderly)
        self.links.close()
        if self.is_current and self._owns_default_group:
            self._end_default_group(is_orderly)
        if problem:
            _exit_with_error(f"the last steps of this run are wrong: {problem}")

    def _end_default_group(self, is_orderly: bool) -> None:
        if not self.links.uses_nccl:
            dist.destroy_process_group()
        elif is_orderly:  # destroying an NCCL group would wait for all the ranks of the node
            abort_default_group()


def _exit_with_error(message: str) -> None:
    """Ends the process with a failure. An exception in an exit handler would leave status 0."""
    sys.stdout.flush()
    print(f"{ShardirError.__name__}: {message}", file=sys.stderr, flush=True)
    os._exit(1)


def join(device: torch.device, timeout: timedelta | None) -> Membership:
    """Returns this process's membership, and makes the default process group if there is none.

    The first call is collective, and so is the first after the script has replaced that group.
    """
    global _current
    if _current is not None and not _current.is_current:
        _current.links.close()
        _current = None
    if _current is None:
        owns_default_group = not dist.is_initialized()
        if owns_default_group:
            initialize(device, timeout)
        _current = Membership(owns_default_group)
    return _current


@atexit.register
def _leave() -> None:
    global _current
    # A forked child must not speak for its parent.
    if _current is not None and _current.pid == os.getpid():
        crashed = hasattr(sys, "last_value")  # an uncaught exception sets it
        _current.leave(crashed)
    _current = None
