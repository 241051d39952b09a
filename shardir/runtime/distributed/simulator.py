"""Every rank's own graph in one process.

Each rank has a thread, but only one runs at a time, until it must wait for others. So a run is deterministic, and
when no rank can go on, that is a deadlock to report. Every operation blocks until all its ranks have reached it,
which is the strictest that a real backend can be.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeVar

import torch

from shardir.backend.comm.interface import Comm, Group, Sizes, Wait, done
from shardir.backend.comm.shards import COMBINE, assemble
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout, Reduction
from shardir.dialects.dist.mesh import Mesh
from shardir.errors import ShardirError
from shardir.runtime.distributed.scheduler import Scheduler

T = TypeVar("T")

MAX_SIMULATED = 4096


class Simulator:
    """A `World` of all the ranks of a mesh, on one device."""

    simulated = True

    def __init__(self, mesh: Mesh, device: torch.device | str = "cpu") -> None:
        if mesh.size > MAX_SIMULATED:
            raise ShardirError(f"the simulator runs up to {MAX_SIMULATED} ranks, but the mesh has {mesh.size}")
        self.ranks: Sequence[int] = range(mesh.size)
        self.device = torch.device(device)
        self._turns = Scheduler(mesh.size)
        self._comms = [_Comm(rank, self._turns) for rank in self.ranks]

    def comm(self, rank: int) -> Comm:
        return self._comms[rank]

    def run(self, function: Callable[[int], T]) -> list[T]:
        if len(self.ranks) == 1:
            return [function(0)]
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

        def as_the_caller(rank: int) -> T:  # these modes belong to a thread
            if stream is not None:
                torch.cuda.set_stream(stream)
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                return function(rank)

        return self._turns.run(as_the_caller)

    def all_gather_object(self, value: T) -> list[T]:
        return [value]

    def side_channel(self) -> Callable[[Any], list[Any]]:
        return self.all_gather_object

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def whole(self, layout: Layout, dtype: torch.dtype, shards: Mapping[int, torch.Tensor | None]) -> torch.Tensor:
        return assemble(layout, shards)


class _Comm(Comm):
    def __init__(self, rank: int, turns: Scheduler) -> None:
        super().__init__(rank)
        self.turns = turns

    def group(self, mesh: Mesh, axes: Axes) -> Group:
        return _Group(self, tuple(sorted(mesh.group(axes, self.rank))))

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        self._message(tensor, self.rank, peer)

    def recv(self, tensor: torch.Tensor, peer: int) -> Wait:
        self._message(tensor, peer, self.rank)
        return done

    def _message(self, tensor: torch.Tensor, sender: int, receiver: int) -> None:
        what = f"a message of {tensor.numel()} x {tensor.dtype} from rank {sender} to rank {receiver}"
        self.turns.meet(self.rank, (sender, receiver), what, tensor.view(-1), lambda ends: ends[1].copy_(ends[0]))


class _Group:
    pack_limit = 1 << 20

    def __init__(self, comm: _Comm, ranks: tuple[int, ...]) -> None:
        self.comm, self.ranks = comm, ranks

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction) -> Wait:
        def act(tensors: list[torch.Tensor]) -> None:
            _copy_to_all(tensors, reduce(COMBINE[reduction], tensors))

        return self._meet(f"all_reduce ({reduction})", tensor, tensor.view(-1), act)

    def broadcast(self, tensor: torch.Tensor, root: int) -> Wait:
        def act(tensors: list[torch.Tensor]) -> None:
            _copy_to_all(tensors, tensors[self.ranks.index(root)])

        return self._meet(f"broadcast from rank {root}", tensor, tensor.view(-1), act)

    def all_gather(self, out: torch.Tensor, part: torch.Tensor, sizes: Sizes) -> Wait:
        def act(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
            _copy_to_all([out for out, _ in pairs], torch.cat([part for _, part in pairs]))

        return self._meet("all_gather", out, (out, part), act)

    def reduce_scatter(self, out: torch.Tensor, parts: torch.Tensor, sizes: Sizes, reduction: Reduction) -> Wait:
        def act(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
            total = reduce(COMBINE[reduction], [parts for _, parts in pairs])
            for (out, _), part in zip(pairs, total.split_with_sizes(sizes), strict=True):
                out.copy_(part)

        return self._meet(f"reduce_scatter ({reduction})", parts, (out, parts), act)

    def all_to_all(self, out: torch.Tensor, parts: torch.Tensor, out_sizes: Sizes, sizes: Sizes) -> Wait:
        def act(pairs: list[tuple[torch.Tensor, Sequence[torch.Tensor]]]) -> None:
            for i, (out, _) in enumerate(pairs):
                out.copy_(torch.cat([parts[i] for _, parts in pairs]))

        return self._meet("all_to_all", None, (out, parts.split_with_sizes(sizes)), act)

    def _meet(self, name: str, common: torch.Tensor | None, offer: T, act: Callable[[list[T]], object]) -> Wait:
        """`common` is a tensor whose size and dtype all ranks must agree on."""
        size = "" if common is None else f" of {common.numel()} x {common.dtype}"
        self.comm.turns.meet(self.comm.rank, self.ranks, name + size, offer, act)
        return done


def _copy_to_all(tensors: Sequence[torch.Tensor], value: torch.Tensor) -> None:
    for tensor in tensors:
        tensor.copy_(value)
