"""What this process keeps for as long as its default process group lasts, and how it leaves."""

from __future__ import annotations

import atexit
from datetime import timedelta

import torch
import torch.distributed as dist

from shardir.runtime.distributed.launch import initialize
from shardir.runtime.distributed.links import Links
from shardir.runtime.distributed.lockstep import Lockstep

_current: Membership | None = None


class Membership:
    """This process's part in a job."""

    def __init__(self, owns_default_group: bool) -> None:
        self.default_group = dist.group.WORLD
        self.links = Links()
        self.lockstep = Lockstep(self.links)
        self._owns_default_group = owns_default_group

    @property
    def is_current(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self.default_group

    def leave(self) -> None:
        self.lockstep.announce_exit()
        self.links.control.close()
        if self.is_current and self._owns_default_group:
            dist.destroy_process_group()


def join(device: torch.device, timeout: timedelta | None) -> Membership:
    global _current
    if _current is None or not _current.is_current:
        owns_default_group = not dist.is_initialized()
        if owns_default_group:
            initialize(device, timeout)
        _current = Membership(owns_default_group)
    return _current


@atexit.register
def _leave() -> None:
    global _current
    membership, _current = _current, None
    if membership is not None:
        membership.leave()
