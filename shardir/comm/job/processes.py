"""One rank in each process, over `torch.distributed`."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardir.backend.collectives.interface import Comm
from shardir.backend.collectives.transfers import reshard
from shardir.comm.connections.linked_comm import LinkedComm
from shardir.comm.connections.links import GroupKey, backend_for
from shardir.comm.groups import NativeGroup
from shardir.comm.in_process import InProcess
from shardir.comm.in_step.blocks import Details, OpenBlock, WorldHistory
from shardir.comm.in_step.checksums import Checksum, has_own_bits
from shardir.comm.in_step.ledger import Note
from shardir.comm.job.launch import from_environment, gpu_identity, require_a_gpu_each
from shardir.comm.job.membership import Membership, join
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh
from shardir.support.errors import ShardirError

T = TypeVar("T")


class Processes(InProcess):
    """A `World` of which this process is one rank. `World` describes the methods."""

    runs_all_ranks = False

    def __init__(self, mesh: Mesh, device: torch.device, timeout: timedelta | None) -> None:
        _require_world_size(mesh)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        membership = join(device, timeout)
        self._links = membership.links
        self._lockstep = membership.lockstep
        self.ranks: Sequence[int] = [self._links.rank]
        self.device = device
        self._timeout = timeout
        self._side: NativeGroup | None = None
        seconds = (timeout or dist.default_pg_timeout).total_seconds()
        # The round is equal on all ranks, and is another for each world that they make.
        self._history = WorldHistory(self._links.control.round + 1, seconds)
        # Processes may start far apart, so a short timeout for steps must not apply here.
        connecting = WorldHistory(0, max(seconds, dist.default_pg_timeout.total_seconds()))
        details = {"the type of device": device.type, "timeout": timeout}
        backend = backend_for(device.type)
        name = "the set-up of a step"
        with self._lockstep.in_step(connecting, name, lambda: details, OpenBlock()):
            self._host = self._links.host_group(timeout)
            if backend == "nccl":
                require_a_gpu_each(self.all_gather_object(gpu_identity(device)))
            self._comm = _ProcessComm(membership, self._history, backend, timeout)

    def in_step(
        self,
        name: str,
        details: Details | None = None,
        *,
        numbered: bool = False,
        restores: bool = False,
        saves: bool = False,
    ) -> AbstractContextManager[OpenBlock]:
        name = self._history.numbered(name) if numbered else name
        block = OpenBlock(restores=restores, saves=saves, numbered=numbered)
        return self._lockstep.in_step(self._history, name, details, block)

    def all_alike(self, name: str, value: Callable[[], object], *, numbered: bool = False) -> bool:
        name = self._history.numbered(name) if numbered else name
        block = OpenBlock(numbered=numbered, must_meet=True, ballot=value)
        with self._lockstep.in_step(self._history, name, dict, block):
            return block.is_unanimous

    def unchecked(self) -> AbstractContextManager[OpenBlock]:
        block = OpenBlock(unchecked=True)
        return self._lockstep.in_step(self._history, "the rest of a step", None, block)

    @contextmanager
    def patiently(self) -> Generator[None]:
        usual = self._history.timeout
        self._history.timeout = max(usual, dist.default_pg_timeout.total_seconds())
        try:
            yield
        finally:
            self._history.timeout = usual

    def expect_equal(self, name: str, value: object, advice: str, team: int | None = None) -> None:
        has_peers = len(self._links.everyone[0]) > 1
        if has_peers and (not isinstance(value, torch.Tensor) or has_own_bits(value)):
            round = self._links.control.round
            note = Note(name, advice, Checksum(value), team, self._history, round)
            self._lockstep.ledger.notes.append(note)

    def comm(self, rank: int) -> Comm:
        return self._comm

    def run(self, function: Callable[[int], T]) -> list[T]:
        result = function(self._comm.rank)
        self._comm.flush()
        return [result]

    def all_gather_object(self, value: T) -> list[T]:
        # Details, even the empty ones that `dict` gives, make a nested block meet, where it sees a
        # rank that has failed or is somewhere else.
        with self._lockstep.in_step(self._history, "an exchange", dict, OpenBlock(must_meet=True)):
            return self._host.all_gather_object(value)

    def side_channel(self) -> Callable[[Any], list[Any]]:
        def details() -> dict[str, bool]:
            return {"being closed or new": self._side is None}

        with self.in_step("opening a side channel", details):
            self._side = self._side or self._links.private_group(self._timeout)
        return self._side.all_gather_object

    def require_readable(self, layout: Layout) -> None:
        if not layout.is_replicated:
            self._links.require_usable()

    def close(self) -> None:
        self._side = None

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        group = self._host if tensor.device.type == "cpu" else self._comm.world
        dense = tensor.detach().contiguous()
        group.broadcast(dense, 0)()
        if not tensor.is_contiguous():
            tensor.detach().copy_(dense)
        return tensor

    def whole(
        self, layout: Layout, dtype: torch.dtype, shards: Mapping[int, torch.Tensor | None]
    ) -> torch.Tensor:
        shard = shards.get(self._comm.rank)
        if shard is None:
            shard = torch.empty(0, dtype=dtype, device=self.device)
        return reshard(shard, layout, Layout.replicated(layout.mesh, layout.shape), self._comm)


class _ProcessComm(LinkedComm):
    """The collectives of this process's rank."""

    def __init__(
        self, membership: Membership, history: WorldHistory, backend: str, timeout: timedelta | None
    ) -> None:
        self._links = membership.links
        self._lockstep = membership.lockstep
        self._history = history
        self._timeout = timeout
        super().__init__(self._links, backend, timeout)
        self.world = self._links.group(self._key_of_all)

    def _open(self, key: GroupKey) -> NativeGroup:
        if self._links.has(key):
            return self._links.group(key)
        # Nothing could wake a rank that waits for a failed one in torch's rendezvous, so all meet
        # first.
        details = {"its ranks": key.partition}
        block = OpenBlock(must_meet=True)
        with self._lockstep.in_step(self._history, "opening a group", lambda: details, block):
            return self._links.group(key)

    def holds_everywhere(self, condition: bool) -> bool:
        with self._lockstep.in_step(self._history, "a vote", dict, OpenBlock(must_meet=True)):
            return all(self._links.host_group(self._timeout).all_gather_object(condition))


def job_size() -> int:
    """Returns the number of processes that were launched together."""
    return dist.get_world_size() if dist.is_initialized() else from_environment("WORLD_SIZE")


def _require_world_size(mesh: Mesh) -> None:
    size = job_size()
    if size != mesh.size:
        raise ShardirError(
            f"the mesh <{mesh.notation}> has {mesh.size} ranks, but the world size is {size}; "
            f"start {mesh.size} processes, or change the mesh"
        )
