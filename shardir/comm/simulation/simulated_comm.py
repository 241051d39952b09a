"""Collectives and messages between simulated ranks, as hard on a program as a real backend may be.

An operation blocks at its start until all its ranks have reached it, so a wrong order is a deadlock. Yet its result
arrives only at its wait, so a missing or late wait gives an error or NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import TypeVar

import torch
from torch import Tensor

from shardir.backend.collectives.interface import Comm, CommGroup, Sizes, Wait
from shardir.backend.collectives.shards import COMBINE
from shardir.comm.simulation.scheduler import Scheduler
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Reduction
from shardir.dialects.dist.mesh import Mesh
from shardir.support.errors import ShardirError

T = TypeVar("T")

POISON = 0xFF
"""Every byte of an output until its wait. That is a NaN in every floating-point type."""


class _InFlight:
    """One rank's side of an operation. Until its wait, the rank may change neither `source` nor `out`."""

    def __init__(
        self, name: str, source: Tensor | None, out: Tensor | None, result: Tensor
    ) -> None:
        self.name, self.result = name, result
        self.source, self.out = _bytes(source), _bytes(out)
        if self.out is not None:
            self.out.fill_(POISON)
        self.snapshot = None if self.source is None else self.source.clone()

    def finish(self) -> None:
        # These kernels are vectorized, and `torch.equal` is not.
        if (
            self.source is not None
            and self.snapshot is not None
            and self.snapshot.bitwise_xor_(self.source).amax()
        ):
            raise ShardirError(f"the input of {self.name} changed while it was in flight")
        if self.out is not None:
            if int(self.out.amin()) != POISON:
                raise ShardirError(f"the output of {self.name} changed while it was in flight")
            self.out.view(self.result.dtype).copy_(self.result)


class SimulatedComm(Comm):
    def __init__(self, rank: int, scheduler: Scheduler) -> None:
        super().__init__(rank)
        self.scheduler, self.on_caller = scheduler, scheduler.on_caller
        self._in_flight: dict[object, _InFlight] = {}
        self._sending: dict[int, Wait] = {}

    def group(self, mesh: Mesh, axes: Axes) -> CommGroup:
        return _Group(self, tuple(sorted(mesh.group(axes, self.rank))))

    def send(self, tensor: Tensor, peer: int) -> None:
        """As on real processes, a message is in flight until the next one to that peer, or the end of the run."""
        if earlier := self._sending.pop(peer, None):
            earlier()
        name, data = self._message(tensor, self.rank, peer)
        self._sending[peer] = self.defer(_InFlight(name, tensor, None, data))

    def recv(self, tensor: Tensor, peer: int) -> Wait:
        name, data = self._message(tensor, peer, self.rank)
        return self.defer(_InFlight(name, None, tensor, data))

    def _message(self, tensor: Tensor, sender: int, receiver: int) -> tuple[str, Tensor]:
        name = f"a message of {_size(tensor)} from rank {sender} to rank {receiver}"
        return name, self.scheduler.meet(
            self.rank, (sender, receiver), name, tensor, lambda ends: _copy(ends[0])
        )

    def defer(self, operation: _InFlight) -> Wait:
        """The wait holds only a key, so that the buffers are freed as soon as it has run."""
        key = object()
        self._in_flight[key] = operation
        return partial(self._wait, key)

    def _wait(self, key: object) -> None:
        if (operation := self._in_flight.pop(key, None)) is not None:
            operation.finish()

    @contextmanager
    def running(self) -> Generator[None]:
        """Around all that a rank does in one run, by whose end it must have waited for everything."""
        try:
            yield
            for wait in self._sending.values():
                wait()
            for operation in self._in_flight.values():
                raise ShardirError(f"nothing waited for {operation.name}")
        finally:
            self._sending.clear()
            self._in_flight.clear()


class _Group:
    """Each collective says how the inputs of all ranks give the flat results of all ranks, in new memory."""

    pack_limit = 1 << 20

    def __init__(self, comm: SimulatedComm, ranks: tuple[int, ...]) -> None:
        self.comm, self.ranks = comm, ranks

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Wait:
        def results(tensors: list[Tensor]) -> Sequence[Tensor]:
            return [_reduced(tensors, reduction)] * len(tensors)

        return self._start(
            f"all_reduce ({reduction}) of {_size(tensor)}", tensor, results, None, tensor
        )

    def broadcast(self, tensor: Tensor, root: int) -> Wait:
        def results(tensors: list[Tensor]) -> Sequence[Tensor]:
            return [_copy(tensors[self.ranks.index(root)])] * len(tensors)

        source, out = (tensor, None) if self.comm.rank == root else (None, tensor)
        return self._start(
            f"broadcast from rank {root} of {_size(tensor)}", tensor, results, source, out
        )

    def all_gather(self, out: Tensor, part: Tensor, sizes: Sizes) -> Wait:
        return self._start(
            f"all_gather of {_size(out)}",
            part,
            lambda parts: [torch.cat(parts)] * len(parts),
            part,
            out,
        )

    def reduce_scatter(
        self, out: Tensor, parts: Tensor, sizes: Sizes, reduction: Reduction
    ) -> Wait:
        def results(tensors: list[Tensor]) -> Sequence[Tensor]:
            return _reduced(tensors, reduction).split_with_sizes(sizes)

        return self._start(
            f"reduce_scatter ({reduction}) of {_size(parts)}", parts, results, parts, out
        )

    def all_to_all(self, out: Tensor, parts: Tensor, out_sizes: Sizes, sizes: Sizes) -> Wait:
        def results(rows: list[Sequence[Tensor]]) -> Sequence[Tensor]:
            return [torch.cat(column) for column in zip(*rows, strict=True)]

        return self._start("all_to_all", parts.split_with_sizes(sizes), results, parts, out)

    def _start(
        self,
        name: str,
        value: T,
        results: Callable[[list[T]], Sequence[Tensor]],
        source: Tensor | None,
        out: Tensor | None,
    ) -> Wait:
        """Ranks meet only under the same `name`, so it holds all that they must agree on."""
        every = self.comm.scheduler.meet(self.comm.rank, self.ranks, name, value, results)
        return self.comm.defer(
            _InFlight(name, source, out, every[self.ranks.index(self.comm.rank)])
        )


def _size(tensor: Tensor) -> str:
    return f"{tensor.numel()} x {tensor.dtype}"


def _bytes(tensor: Tensor | None) -> Tensor | None:
    """A tensor's bytes, or None if it is empty. A lone element may have any stride, which `view` would refuse."""
    if tensor is None or not tensor.numel():
        return None
    return (tensor.view(-1) if tensor.numel() > 1 else tensor.as_strided([1], [1])).view(
        torch.uint8
    )


def _copy(tensor: Tensor) -> Tensor:
    return tensor.view(-1).clone()


def _reduced(tensors: Sequence[Tensor], reduction: Reduction) -> Tensor:
    return reduce(COMBINE[reduction], tensors).view(-1) if len(tensors) > 1 else _copy(tensors[0])
