"""One rank in each process, over `torch.distributed`."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # pyright: ignore[reportPrivateImportUsage]
from torch.distributed.rendezvous import rendezvous

from shardir.backend.comm.interface import Comm, Group, Wait
from shardir.backend.comm.transfers import reshard
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Mesh, grid
from shardir.errors import ShardirError
from shardir.runtime.distributed.groups import GlooGroup, NativeGroup, reporting
from shardir.runtime.distributed.mailboxes import Mailboxes
from shardir.runtime.distributed.shared_memory import NodeGroup

T = TypeVar("T")
Partition = tuple[tuple[int, ...], ...]

_groups: dict[tuple[object, ...], NativeGroup] = {}
"""Groups cost connections and device memory, so all the steps of a process share them."""

_shortcuts: dict[NativeGroup, NativeGroup] = {}
"""For each gloo group, itself or its form in shared memory."""


class Processes:
    """A `World` of which this process is one rank."""

    simulated = False

    def __init__(self, mesh: Mesh, device: torch.device, timeout: timedelta | None) -> None:
        size = dist.get_world_size() if dist.is_initialized() else _from_environment("WORLD_SIZE")
        if size != mesh.size:
            raise ShardirError(
                f"the mesh <{mesh.notation}> has {mesh.size} ranks, but the world size is {size}; "
                f"start {mesh.size} processes, or change the mesh"
            )
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            _initialize(device, timeout)
        self.ranks: Sequence[int] = [dist.get_rank()]
        self.device = device
        self._comm = _Comm(dist.get_rank(), _backend_for(device), timeout)
        self._control = self._comm.open(self._comm.everyone, _backend_for(torch.device("cpu")))
        self._side: NativeGroup | None = None

    def comm(self, rank: int) -> Comm:
        return self._comm

    def run(self, function: Callable[[int], T]) -> list[T]:
        result = function(self._comm.rank)
        self._comm.flush()
        return [result]

    def all_gather_object(self, value: T) -> list[T]:
        return _all_gather_object(self._control, value)

    def side_channel(self) -> Callable[[Any], list[Any]]:
        if self._side is None:
            self._side = self._comm.create(self._comm.everyone, _backend_for(torch.device("cpu")))
        return partial(_all_gather_object, self._side)

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        group = self._control if tensor.device.type == "cpu" else self._comm.world
        dense = tensor.detach().contiguous()
        group.broadcast(dense, 0)()
        if not tensor.is_contiguous():
            tensor.detach().copy_(dense)
        return tensor

    def whole(self, layout: Layout, dtype: torch.dtype, shards: Mapping[int, torch.Tensor | None]) -> torch.Tensor:
        shard = shards.get(self._comm.rank)
        if shard is None:
            shard = torch.empty(0, dtype=dtype, device=self.device)
        return reshard(shard, layout, Layout.replicated(layout.mesh, layout.shape), self._comm)


class _Comm(Comm):
    def __init__(self, rank: int, backend: str, timeout: timedelta | None) -> None:
        super().__init__(rank)
        self.backend, self.timeout = backend, timeout
        self.everyone: Partition = (tuple(range(dist.get_world_size())),)
        self.world = self.open(self.everyone, backend)
        self._along: dict[tuple[Mesh, Axes], Group] = {}
        self._sending: dict[int, Wait] = {}

    def group(self, mesh: Mesh, axes: Axes) -> Group:
        if (mesh, axes) not in self._along:
            others = [axis for axis in mesh.axes if axis not in axes and axis.name != MICROBATCH_AXIS]
            groups = (sorted(mesh.rank_at(here | there) for there in grid(axes)) for here in grid(others))
            self._along[mesh, axes] = self._fastest(tuple(sorted(map(tuple, groups))))
        return self._along[mesh, axes]

    def open(self, partition: Partition, backend: str) -> NativeGroup:
        if (key := (dist.group.WORLD, partition, backend, self.timeout)) not in _groups:
            default = _backends().get("cuda" if backend == "nccl" else "cpu")
            fits = (partition, backend, self.timeout) == (self.everyone, default, None)
            _groups[key] = self.create(partition, backend, dist.group.WORLD if fits else None)
        return _groups[key]

    @reporting
    def create(self, partition: Partition, backend: str, handle: Any = None) -> NativeGroup:
        """This rank's group. torch wants every process to make every group."""
        if handle is None:
            handle, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in partition], self.timeout, backend)
        ranks = next(ranks for ranks in partition if self.rank in ranks)
        return (GlooGroup if backend == "gloo" else NativeGroup)(handle, ranks, self.rank)

    def _fastest(self, partition: Partition) -> NativeGroup:
        group = self.open(partition, self.backend)
        if isinstance(group, GlooGroup) and group not in _shortcuts:
            seconds, gather = (
                (self.timeout or dist.default_pg_timeout).total_seconds(),
                partial(_all_gather_object, group),
            )
            boxes = Mailboxes.open(group.index, len(group.ranks), seconds, gather)
            _shortcuts[group] = NodeGroup(group, boxes) if boxes else group
        return _shortcuts.get(group, group)

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        # Waiting for the message before bounds the memory in flight, and is weaker than having blocked on it.
        if earlier := self._sending.pop(peer, None):
            earlier()
        self._sending[peer] = self.world.send(tensor, peer)

    def recv(self, tensor: torch.Tensor, peer: int) -> Wait:
        return self.world.recv(tensor, peer)

    def flush(self) -> None:
        while self._sending:
            self._sending.popitem()[1]()


def _backends() -> dict[str, str]:
    """The default group's backend for each type of device."""
    return {device: name for device, _, name in (part.partition(":") for part in dist.get_backend_config().split(","))}


def _backend_for(device: torch.device) -> str:
    name = _backends().get(device.type, "gloo")
    return "nccl" if device.type == "cuda" and name == "gloo" else name


def _from_environment(name: str) -> int:
    if not (text := os.environ.get(name, "")).isdecimal():
        raise ShardirError(f"the environment variable {name} must be a number, not {text!r}; launch with torchrun")
    return int(text)


def _initialize(device: torch.device, timeout: timedelta | None) -> None:
    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        # Processes may start far apart, so a short timeout for steps must not apply here.
        store, rank, size = next(rendezvous("env://", timeout=max(timeout or timedelta(), dist.default_pg_timeout)))
        if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
            # torchrun's store outlives a restart, and still has the dead processes' addresses.
            store = PrefixStore(f"restart {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    except (RuntimeError, ValueError) as error:
        raise ShardirError(f"cannot join the other processes: {error}") from error
    atexit.register(_destroy, dist.group.WORLD)


def _destroy(world: object) -> None:
    if dist.is_initialized() and dist.group.WORLD is world:
        dist.destroy_process_group()


atexit.register(_groups.clear)
atexit.register(_shortcuts.clear)


@reporting
def _all_gather_object(group: NativeGroup, value: T) -> list[T]:
    values = [value] * len(group.ranks)
    dist.all_gather_object(values, value, group.handle)
    return values
