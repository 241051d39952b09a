"""The collectives of a rank that has a process of its own."""

from datetime import timedelta

import torch

from shardir.backend.collectives.interface import Comm, CommGroup, Wait
from shardir.comm.connections.links import GroupKey, Links, Partition
from shardir.comm.groups import NativeGroup
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.mesh import MICROBATCH_AXIS, Mesh, grid


class LinkedComm(Comm):
    """Opens each group at its first use. A subclass says how the ranks meet for that."""

    world: NativeGroup
    """The group of all ranks, which a subclass opens."""

    def __init__(self, links: Links, backend: str, timeout: timedelta | None) -> None:
        super().__init__(links.rank)
        self._key_of_all = GroupKey(links.everyone, backend, timeout)
        self._along: dict[tuple[Mesh, Axes], CommGroup] = {}

    def group(self, mesh: Mesh, axes: Axes) -> CommGroup:
        if (mesh, axes) not in self._along:
            key = self._key_of_all._replace(partition=_partition(mesh, axes))
            self._along[mesh, axes] = self._open(key)
        return self._along[mesh, axes]

    def _open(self, key: GroupKey) -> NativeGroup:
        raise NotImplementedError

    def watch(self, device: torch.device) -> None:
        # torch's watchdog times only the collectives that Python starts, so start one that waits
        # its turn.
        if group := next((group for group in self._along.values() if len(group.ranks) > 1), None):
            group.all_reduce(torch.zeros(1, device=device), "sum")()

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self.world.send(tensor, peer)

    def recv(self, tensor: torch.Tensor, peer: int) -> Wait:
        return self.world.recv(tensor, peer)

    def flush(self) -> None:
        self.world.flush()


def _partition(mesh: Mesh, axes: Axes) -> Partition:
    """Returns all the groups of ranks that differ only along `axes`, in one order on all ranks."""
    others = [axis for axis in mesh.axes if axis not in axes and axis.name != MICROBATCH_AXIS]
    groups = (sorted(mesh.rank_at(here | there) for there in grid(axes)) for here in grid(others))
    return tuple(sorted(map(tuple, groups)))
