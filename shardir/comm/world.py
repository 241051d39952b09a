"""The ranks that this process runs: one under `torchrun`, or all, simulated or on workers."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from shardir.backend.collectives.interface import Comm
from shardir.backend.env import Env
from shardir.comm.connections.control import MAX_TIMEOUT
from shardir.comm.in_step.blocks import Details, OpenBlock
from shardir.comm.job.launch import choose_device
from shardir.comm.job.processes import Processes, job_size
from shardir.comm.simulation.simulator import Simulator
from shardir.comm.workers.crew import Crew
from shardir.comm.workers.workers import Workers
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.support.errors import ShardirError

T = TypeVar("T")

logger = logging.getLogger("shardir")

crews: list[Crew] = []
"""It has one item from `shardir.start` until those workers are stopped."""


class World(Protocol):
    """The ranks that this process runs, and the ways in which it talks to the others.

    `connect` gives one. All processes must call the methods that communicate in the same order.
    """

    ranks: Sequence[int]
    """The ranks that this process runs."""
    remote: Sequence[int]
    """Those of `ranks` that are workers, so that their shards lie in other processes."""
    device: torch.device
    runs_all_ranks: bool
    """Whether this process runs all the ranks, so that there is no other caller to agree with."""

    def in_step(
        self,
        name: str,
        details: Details | None = None,
        *,
        numbered: bool = False,
        restores: bool = False,
        saves: bool = False,
    ) -> AbstractContextManager[OpenBlock]:
        """Opens a block that all ranks enter together. All that communicates belongs in one.

        All ranks raise on entry unless they have the same `name` and `details`. If the block raises
        on one rank, the others raise too: where they wait for that rank, or else on entering their
        next block. A block inside another compares nothing unless it has `details`. The simulator
        does not even call `details`.

        `numbered` counts the attempts, as in "step 12", so that ranks which have skipped different
        batches cannot go on. A block that `restores` all the state is admitted after any failure,
        and starts the counts again. One that `saves` the state first waits for every checksum.

        Signal handlers run at the start of an outermost numbered block, on all ranks.
        """
        ...

    def all_alike(self, name: str, value: Callable[[], object], *, numbered: bool = False) -> bool:
        """Returns whether `value()` has the same text on every rank.

        It takes one meeting, and no collective. `numbered` is as for `in_step`.
        """
        ...

    def unchecked(self) -> AbstractContextManager[OpenBlock]:
        """Opens a block with no meetings, for code that all ranks run alike right after one.

        The names and details of the blocks inside are compared at the next meeting. Exchanges and
        saves still meet.
        """
        ...

    def patiently(self) -> AbstractContextManager[None]:
        """Opens a block whose meetings outlast a short `timeout`, for work that one rank does."""
        ...

    def expect_equal(self, name: str, value: object, advice: str, team: int | None = None) -> None:
        """Has all ranks raise, with `advice`, unless they give the same tensor or number.

        A live tensor always passes. This neither communicates nor waits for a GPU: a checksum rides
        on a later meeting, at the latest on that of the next save. So between two meetings all
        ranks must make the same calls to this. After a difference the state is refused until a
        load, unless the call came from the `details` of the very block that found it.

        With `team`, only the ranks that give the same number are compared.
        """
        ...

    def require_readable(self, layout: Layout) -> None:
        """Raises if it is known that `whole` would fail, since ranks have ended. Sends nothing."""
        ...

    def close(self) -> None:
        """Frees the side channel. The world stays usable."""
        ...

    def comm(self, rank: int) -> Comm:
        """Returns the collectives of one of `ranks`, for use inside `run`."""
        ...

    def run(self, function: Callable[[int], T]) -> list[T]:
        """Calls a function that may communicate, for each of `ranks`, and returns the results.

        For a worker the function is pickled, as are those of `map` and `for_each`. So make it a
        `partial` that holds little: this world, what `map` and `scatter` return, and plain values.
        A worker gets a copy of any ordinary tensor among those.
        """
        ...

    def map(
        self, function: Callable[[int], Sequence[T]], *, communicates: bool = False
    ) -> Sequence[Mapping[int, T]]:
        """Calls a function for each of `ranks`. Returns each position of its results, by rank.

        The results stay with their ranks. Unless it `communicates`, nothing waits for the workers,
        and the function must change nothing in place. If it communicates, a result that is a tuple comes
        back with the worker's reply, so that looking it up costs nothing.
        """
        ...

    def for_each(self, function: Callable[[int], object]) -> None:
        """Calls a function that writes in place, and does not communicate, for each of `ranks`."""
        ...

    def scatter(self, values: Mapping[int, T]) -> Mapping[int, T]:
        """Brings each rank's value to that rank, and to no other."""
        ...

    def share_envs(self, envs: Mapping[int, Env]) -> Mapping[int, Env]:
        """Returns the ranks' environments as they are now, in a form that a function may hold."""
        ...

    def share_ops(self, names: Iterable[str]) -> None:
        """Makes sure that all ranks have these custom ops, as this process defines them now."""
        ...

    def all_gather_object(self, value: T) -> list[T]:
        """Returns each process's value. The simulator has one process."""
        ...

    def side_channel(self) -> Callable[[Any], list[Any]]:
        """Returns another `all_gather_object`, which one background thread may use."""
        ...

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrites a tensor with the first process's, and returns it."""
        ...

    def whole(
        self, layout: Layout, dtype: torch.dtype, shards: Mapping[int, torch.Tensor | None]
    ) -> torch.Tensor:
        """Returns the global tensor on every process, given the shards of `ranks`.

        The result may be one of those shards, and not a copy.
        """
        ...


def connect(
    mesh: Mesh, device: torch.device | str | None = None, timeout: float | timedelta | None = None
) -> World:
    """Returns this process's world: its workers, its rank of a launched job, or a simulator.

    `timeout` is the longest that a rank waits for another, in seconds.
    """
    limit = _checked_timeout(timeout)
    if crews and mesh.size > 1:
        return Workers(crews[0], mesh, choose_device(device, use_local_rank=False), limit)
    if _is_in_job():
        return Processes(mesh, choose_device(device, use_local_rank=True), limit)
    world = Simulator(mesh, choose_device(device, use_local_rank=False))
    if mesh.size > 1:
        logger.warning(
            "shardir: simulating %d ranks in one process on %s; launch with shardir-run or "
            "torchrun to run them in parallel",
            mesh.size,
            world.device,
        )
    return world


def world_size() -> int:
    """Returns how many ranks there are to run on: with the workers, in the job, or else 1."""
    if crews:
        return crews[0].size
    return job_size() if _is_in_job() else 1


def _is_in_job() -> bool:
    is_launched = {"RANK", "WORLD_SIZE"} <= os.environ.keys()
    return dist.is_available() and (dist.is_initialized() or is_launched)


def _checked_timeout(timeout: object) -> timedelta | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise ShardirError(f"timeout must be a positive number of seconds, not {timeout!r}")
    # torch counts in milliseconds, and takes 0 for no limit.
    return timedelta(seconds=min(max(seconds, 0.001), MAX_TIMEOUT.total_seconds()))
