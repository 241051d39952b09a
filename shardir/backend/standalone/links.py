"""A rank's links to the others, as torch's functional collectives, for a graph that is traced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from shardir.backend.collectives.interface import Comm, Sizes, Wait
from shardir.dialects.dist.dims import Axes, format_axes
from shardir.dialects.dist.layout import Reduction
from shardir.dialects.dist.mesh import Mesh, grid
from shardir.support.errors import ShardirError

WORLD = "0"
"""The name that torch gives the default process group."""

_OPS: Any = torch.ops._c10d_functional


class FunctionalComm(Comm):
    """Names each group after its axes, or as `given` says. That of all ranks is the default one."""

    def __init__(self, rank: int, mesh: Mesh, given: Mapping[str, dist.ProcessGroup | str]) -> None:
        super().__init__(rank)
        self.groups: dict[str, tuple[int, ...]] = {}
        """The ranks of each group that has been used, by its name."""
        self._mesh = mesh
        self._given = {_key_of(mesh, key, group): group for key, group in given.items()}
        self._sends: list[Tensor] = []

    def group(self, mesh: Mesh, axes: Axes) -> FunctionalGroup:
        coords = mesh.coords(self.rank)
        ranks = tuple(sorted(mesh.rank_at({**coords, **along}) for along in grid(axes)))
        key = _key(mesh, axes)
        name = self._name(key, ranks)
        self.groups[name] = ranks
        return FunctionalGroup(name, ranks)

    def send(self, tensor: Tensor, peer: int) -> None:
        self._sends.append(_message("isend")(tensor.view(-1), peer, 0, self._world()))

    def recv(self, tensor: Tensor, peer: int) -> Wait:
        return _into(tensor, _message("irecv")(torch.empty_like(tensor), peer, 0, self._world()))

    def finish_sends(self) -> None:
        """Waits for all sends. It comes last, so that none keeps its rank from going on."""
        for pending in self._sends:
            _OPS.wait_tensor(pending)

    def _world(self) -> str:
        self.groups[WORLD] = tuple(range(self._mesh.size))
        return WORLD

    def _name(self, key: str, ranks: tuple[int, ...]) -> str:
        group = self._given.get(key)
        if group is None:
            return WORLD if len(ranks) == self._mesh.size else key
        if isinstance(group, str):
            return group
        if (members := tuple(dist.get_process_group_ranks(group))) != ranks:
            raise ShardirError(
                f"the group for {key!r} has the ranks {members}, but rank {self.rank} needs {ranks}"
            )
        return group.group_name


class FunctionalGroup:
    """The collectives of one group. Torch's take parts of one size, so uneven ones are padded."""

    pack_limit = 0

    def __init__(self, name: str, ranks: tuple[int, ...]) -> None:
        self.name = name
        self.ranks = ranks

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Wait:
        return _into(tensor, _OPS.all_reduce(tensor, reduction, self.name))

    def broadcast(self, tensor: Tensor, root: int) -> Wait:
        return _into(tensor, _OPS.broadcast(tensor, self.ranks.index(root), self.name))

    def all_gather(self, out: Tensor, part: Tensor, sizes: Sizes) -> Wait:
        most = max(sizes)
        pending = _OPS.all_gather_into_tensor(_padded(part, most), len(sizes), self.name)

        def without_padding(parts: Tensor) -> Tensor:
            return torch.cat([parts.narrow(0, i * most, size) for i, size in enumerate(sizes)])

        return _into(out, pending, without_padding if min(sizes) < most else None)

    def reduce_scatter(
        self, out: Tensor, parts: Tensor, sizes: Sizes, reduction: Reduction
    ) -> Wait:
        most = max(sizes)
        if min(sizes) < most:
            parts = torch.cat([_padded(part, most) for part in parts.split(list(sizes))])
        pending = _OPS.reduce_scatter_tensor(parts, reduction, len(sizes), self.name)
        return _into(out, pending, (lambda own: own[: len(out)]) if len(out) < most else None)

    def all_to_all(self, out: Tensor, parts: Tensor, out_sizes: Sizes, sizes: Sizes) -> Wait:
        return _into(out, _OPS.all_to_all_single(parts, list(out_sizes), list(sizes), self.name))


def _key(mesh: Mesh, axes: Axes) -> str:
    return format_axes(tuple(axis for axis in mesh.axes if axis in axes and axis.size > 1))


def _key_of(mesh: Mesh, text: object, group: object) -> str:
    """Returns the key of a group that the user has given for the axes in `text`."""
    if not isinstance(group, dist.ProcessGroup | str):
        raise ShardirError(f"the group for {text!r} must be a process group or its name")
    names = [name.strip() for name in str(text).split("*")]
    if unknown := [name for name in names if not mesh.has(name)]:
        raise ShardirError(f"groups: {unknown[0]!r} is no axis of the mesh <{mesh.notation}>")
    return _key(mesh, tuple(axis for name in names for axis in mesh.resolve(name)))


def _into(out: Tensor, pending: Tensor, finish: Callable[[Tensor], Tensor] | None = None) -> Wait:
    """Returns the wait for a collective, which puts its result where the transfer expects it."""

    def wait() -> None:
        arrived = _OPS.wait_tensor(pending)
        out.copy_(finish(arrived) if finish else arrived)

    return wait


def _padded(part: Tensor, length: int) -> Tensor:
    return part if len(part) == length else pad(part, (0, length - len(part)))


def _message(name: str) -> Callable[..., Tensor]:
    if not hasattr(_OPS, name):
        raise ShardirError(
            f"torch {torch.__version__} has no functional {name}, which a pipeline's graph needs"
        )
    return getattr(_OPS, name)
