"""A `World` whose one Python drives all the ranks, each in a process of its own."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardir.backend.collectives.interface import Comm
from shardir.backend.collectives.transfers import reshard
from shardir.backend.env import Env
from shardir.comm.alone import Alone
from shardir.comm.in_step.blocks import Details, OpenBlock
from shardir.comm.workers import held, peers
from shardir.comm.workers.crew import Crew
from shardir.comm.workers.envs import EnvCopies, SharedEnvs
from shardir.comm.workers.handles import Spread
from shardir.comm.workers.messenger import DEFAULT_TIMEOUT
from shardir.comm.workers.wire import Handle, Mode, Recipe
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.interop.private.subclasses import has_memory
from shardir.support.errors import ShardirError

T = TypeVar("T")


class Workers(Alone, Handle):
    """All the ranks of a crew, on one type of device. `World` describes the methods."""

    def __init__(
        self, crew: Crew, mesh: Mesh, device: torch.device, timeout: timedelta | None
    ) -> None:
        _require_fit(crew, mesh, device)
        self.ranks: Sequence[int] = range(crew.size)
        self.remote: Sequence[int] = range(1, crew.size)
        self.device = device
        self._crew = crew
        self._timeout = timeout
        self._seconds = timeout.total_seconds() if timeout else DEFAULT_TIMEOUT
        self._peers = crew.connect()
        self._env_copies = WeakIdKeyDictionary()
        self._damage: str | None = None
        """Why the state is not the result of any whole step, if it is not."""
        self._known_spoilings = len(crew.spoilt_by)
        crew.gather(partial(_open_comm, self))

    def on_worker(self) -> Recipe:
        return _OnWorker, (self.device, self._timeout)

    @contextmanager
    def in_step(
        self,
        name: str,
        details: Details | None = None,
        *,
        numbered: bool = False,
        restores: bool = False,
        saves: bool = False,
    ) -> Generator[OpenBlock]:
        if saves:
            self.run(_nothing)  # A write that nothing has waited for may have failed.
        if numbered or saves:
            self._require_whole_state()
        failures = self._crew.failures
        with super().in_step(name, restores=restores, saves=saves) as block:
            try:
                yield block
            except BaseException as error:
                if block.writes and self._crew.failures != failures:
                    self._damage = f"{name} failed midway ({error})"
                raise
            if block.restores:
                self._damage = None
                self._known_spoilings = len(self._crew.spoilt_by)

    def comm(self, rank: int) -> Comm:
        return self._peers.comm(self.device.type, self._timeout)

    def run(self, function: Callable[[int], T]) -> list[T]:
        return self._crew.gather(function, self._seconds)

    def map(
        self, function: Callable[[int], Sequence[T]], *, communicates: bool = False
    ) -> Sequence[Mapping[int, T]]:
        mode = Mode.COMMUNICATES if communicates else Mode.READS
        return self._crew.map(function, mode, self._seconds)

    def for_each(self, function: Callable[[int], object]) -> None:
        self._crew.for_each(function)

    def scatter(self, values: Mapping[int, T]) -> Mapping[int, T]:
        return values if isinstance(values, Spread) else self._crew.scatter(values)

    def share_envs(self, envs: Mapping[int, Env]) -> Mapping[int, Env]:
        if envs[0] not in self._env_copies:
            (copies,) = self._crew.map(partial(_new_env, self), Mode.READS)
            self._env_copies[envs[0]] = EnvCopies(self._crew, copies)
        self._env_copies[envs[0]].follow(envs)
        return SharedEnvs(envs, self._env_copies[envs[0]])

    def share_ops(self, names: Iterable[str]) -> None:
        self._crew.share_ops(names)

    def require_readable(self, layout: Layout) -> None:
        self._crew.roster.require_intact()
        if not layout.is_replicated:
            self._crew.roster.require_running()

    def whole(
        self, layout: Layout, dtype: torch.dtype, shards: Mapping[int, torch.Tensor | None]
    ) -> torch.Tensor:
        own = shards.get(0)
        if not layout.is_replicated:
            if not isinstance(shards, Spread):
                shards = self.scatter({rank: shards.get(rank) for rank in self.ranks})
            whole = self.run(partial(_whole_on_rank_0, self, layout, dtype, shards))[0]
        else:
            self._crew.roster.require_intact()
            whole = own
        assert whole is not None
        is_own_shard = own is not None and has_memory(own) and whole.data_ptr() == own.data_ptr()
        return whole.clone() if is_own_shard else whole

    def _require_whole_state(self) -> None:
        spoilings = self._crew.spoilt_by[self._known_spoilings :]
        if cause := self._damage or next(iter(spoilings), None):
            raise ShardirError(f"the state is partly updated, since {cause}; load a checkpoint")


class _OnWorker(NamedTuple):
    """All that a function finds of its world in a worker."""

    device: torch.device
    timeout: timedelta | None

    def comm(self, rank: int) -> Comm:
        assert peers.current and rank == held.rank
        return peers.current.comm(self.device.type, self.timeout)


def _nothing(rank: int) -> None:
    pass


def _open_comm(world: Workers, rank: int) -> None:
    world.comm(rank)


def _new_env(world: Workers, rank: int) -> list[Env | None]:
    return [Env(world.device, comm=world.comm(rank)) if rank else None]


def _whole_on_rank_0(
    world: Workers, layout: Layout, dtype: torch.dtype, shards: Mapping[int, Any], rank: int
) -> torch.Tensor | None:
    shard = shards[rank]
    if shard is None:
        shard = torch.empty(0, dtype=dtype, device=world.device)
    whole = reshard(shard, layout, Layout.replicated(layout.mesh, layout.shape), world.comm(rank))
    return None if rank else whole


def _require_fit(crew: Crew, mesh: Mesh, device: torch.device) -> None:
    crew.roster.require_running()
    if mesh.size != crew.size:
        raise ShardirError(
            f"the mesh <{mesh.notation}> has {mesh.size} ranks, but {crew.size} have been started; "
            f"start {mesh.size}, or change the mesh"
        )
    if device.type == "cuda" and device != crew.device:
        has = (
            f"its one GPU is {crew.device}"
            if crew.device.type == "cuda"
            else "this node has fewer GPUs than that"
        )
        raise ShardirError(
            f"the script cannot drive {crew.size} ranks from {device}, since {has}; pass "
            f"device={crew.device.type!r}, or start one rank for each GPU"
        )
