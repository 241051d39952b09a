"""`start`: giving this process workers, so that it can drive several devices."""

from __future__ import annotations

import atexit
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from shardir.api.distribute import check_loop_options, distribute
from shardir.checkpoint.checkpointer import wait_for_saves
from shardir.comm.workers.crew import Crew
from shardir.comm.workers.spawning import Worker, local_workers
from shardir.comm.world import crews
from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.options import takes_options
from shardir.interop.private.custom_ops import recording_kernels
from shardir.interop.private.patching import replacing
from shardir.options.definitions import Options
from shardir.session.automatic.takeover import Takeover
from shardir.support.errors import ShardirError

_current: Started | None = None


class Started:
    """The workers of this process. They last until `stop`, the end of a `with` block, or exit."""

    def __init__(self, crew: Crew) -> None:
        self.exit_status = 0
        """What the launchers of other nodes are told when the workers stop."""
        self._crew = crew
        self._watching = ExitStack()
        self._patches = ExitStack()
        self._patches.enter_context(recording_kernels())
        if torch.cuda.device_count() > 1:  # or libraries would spread over the GPUs by themselves
            self._patches.enter_context(replacing(torch.cuda, "device_count", lambda: 1))
        crews.append(crew)

    @property
    def size(self) -> int:
        """The number of ranks: this process and its workers."""
        return self._crew.size

    @property
    def device(self) -> torch.device:
        """This process's GPU if there is one for each rank, or else the CPU."""
        return self._crew.device

    @property
    def pids(self) -> list[int]:
        """The process ids of the workers on this node."""
        return [each.process.pid for each in self._crew.roster.workers if each.process]

    @property
    def is_unused(self) -> bool:
        """Whether there are workers, and no model has been given to them yet."""
        return self.size > 1 and self._crew.peers is None

    def distribute_with(self, options: Mapping[str, Any] | None) -> None:
        """Has models distributed at their first call with these keywords, or with None not."""
        self._watching.close()
        if options is not None:
            takeover = Takeover(distribute, options)
            self._watching.enter_context(takeover.watching())

    def stop(self) -> None:
        """Waits for any save, and ends the workers. The shards that they hold go with them."""
        global _current
        if _current is self:
            wait_for_saves()
            _current = None
            crews.clear()
            self._watching.close()
            self._patches.close()
            self._crew.stop(self.exit_status)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        state = ", stopped" if self._crew.roster.end else ""
        return f"<shardir: {self.size} ranks on {self._crew.device.type}{state}>"


@takes_options
def start(
    n: int | None = None,
    *,
    mesh: Mesh | None = None,
    automatic: bool = True,
    plan: str | Mapping[str, str] | None = None,
    backend: str | None = None,
    timeout: float | timedelta | None = None,
    **options: Any,
) -> Started:
    """Makes this process rank 0 of `n`, and starts a worker process for each other rank.

    From then on, `parallelize`, `distribute` and `distribute_trainer` use these ranks, and the
    process sees one GPU. A second call with the same `n` keeps the workers and their models.

    Args:
        n: by default the size of `mesh`, or else the number of GPUs.
        automatic: whether each model that an optimizer trains is distributed at its first call,
            as is a large frozen one. The other keywords are those of `distribute`, for them.
    """
    given = {"mesh": mesh, "plan": plan, "backend": backend, "timeout": timeout, **options}
    given = {name: value for name, value in given.items() if value is not None}
    check_keywords(given, n)
    if {"RANK", "WORLD_SIZE"} <= os.environ.keys() or dist.is_initialized():
        raise ShardirError(
            "shardir.start is for a process that runs alone, but this one is a rank of a job; "
            "leave the call out, or launch with python or shardir-run in place of torchrun"
        )
    if n is None and mesh is None and _current:
        n = _current.size
    size = n or (mesh.size if mesh else count_gpus() or 1)
    if _current and (crews[0].roster.end or _current.size != size):
        _current.stop()
    started = _current or start_with(local_workers(size - 1), size)
    started.distribute_with(given if automatic else None)
    if size > 1:
        crews[0].connect()
    return started


def start_with(workers: Sequence[Worker], on_node: int, address: str | None = None) -> Started:
    """Takes charge of some workers. `on_node` ranks are on this node, which others reach at `address`."""
    global _current
    if on_node > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(
            max(min(torch.get_num_threads(), (os.cpu_count() or 1) // on_node), 1)
        )
    _current = Started(Crew(workers, count_gpus() >= on_node, address))
    return _current


def count_gpus() -> int:
    """Returns the number of GPUs. Once workers have started, that is one at most."""
    return torch.cuda.device_count()


def check_keywords(given: Mapping[str, Any], n: object) -> None:
    """Raises if these keywords for `distribute` cannot suit `n` ranks."""
    if n is not None and (type(n) is not int or n < 1):
        raise ShardirError(f"the number of ranks must be a positive integer, not {n!r}")
    mesh = given.get("mesh")
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ShardirError(f"the mesh must be a shardir.Mesh, such as Mesh(dp=2), not {mesh!r}")
    if mesh is not None and n not in (None, mesh.size):
        raise ShardirError(f"the mesh <{mesh.notation}> has {mesh.size} ranks, and not {n}")
    own = ("mesh", "backend", "timeout", "device")
    options = Options(**{name: value for name, value in given.items() if name not in own})
    check_loop_options(options, given.get("backend", "eager"))


@atexit.register
def _stop_at_exit() -> None:
    if _current is not None and crews[0].roster.is_ours:
        _current.stop()
