"""Collectives and messages between simulated ranks, as hard on a program as a real backend may be.

An operation blocks at its start until all its ranks have reached it, so a wrong order is a
deadlock. Yet its result arrives only at its wait, so a missing or late wait gives an error or NaN.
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
    """One rank's side of an operation, from its start until its wait.

    Meanwhile the rank may change neither `source` nor `out`.
    """

    def __init__(
        self, name: str, source: Tensor | None, out: Tensor | None, result: Tensor
    ) -> None:
        self.name = name
        self.result = result
        self.source = _bytes(source)
        self.out = _bytes(out)
        if self.out is not None:
            self.out.fill_(POISON)
        self.snapshot = None if self.source is None else self.source.clone()

    def finish(self) -> None:
        """Raises if the rank has changed a buffer, and otherwise delivers the result."""
        if self.source is not None and self.snapshot is not None:
            # These kernels are vectorized, and `torch.equal` is not.
            has_changed = self.snapshot.bitwise_xor_(self.source).amax()
            if has_changed:
                raise ShardirError(f"the input of {self.name} changed while it was in flight")
        if self.out is not None:
            if int(self.out.amin()) != POISON:
                raise ShardirError(f"the output of {self.name} changed while it was in flight")
            self.out.view(self.result.dtype).copy_(self.result)


class SimulatedComm(Comm):
    """The collectives and messages of one simulated rank, and those that it has in flight."""

    def __init__(self, rank: int, scheduler: Scheduler) -> None:
        super().__init__(rank)
        self.scheduler = scheduler
        self.on_caller = scheduler.on_caller
        self._in_flight: dict[object, _InFlight] = {}
        self._sending: dict[int, Wait] = {}

    def group(self, mesh: Mesh, axes: Axes) -> CommGroup:
        return _Group(self, tuple(sorted(mesh.group(axes, self.rank))))

    def send(self, tensor: Tensor, peer: int) -> None:
        # As on real processes, a message is in flight until the next one to that peer, or the end
        # of the run.
        if earlier := self._sending.pop(peer, None):
            earlier()
        name, data = self._message(tensor, self.rank, peer)
        self._sending[peer] = self.defer(_InFlight(name, tensor, None, data))

    def recv(self, tensor: Tensor, peer: int) -> Wait:
        name, data = self._message(tensor, peer, self.rank)
        return self.defer(_InFlight(name, None, tensor, data))

    def _message(self, tensor: Tensor, sender: int, receiver: int) -> tuple[str, Tensor]:
        """Meets the other end of a message. Returns its name, and a copy of what is sent."""
        name = f"a message of {_size(tensor)} from rank {sender} to rank {receiver}"
        pair = (sender, receiver)
        data = self.scheduler.meet(self.rank, pair, name, tensor, lambda ends: _copy(ends[0]))
        return name, data

    def defer(self, operation: _InFlight) -> Wait:
        """Returns the wait that finishes an operation.

        It holds only a key, so that the buffers are freed as soon as it has run.
        """
        key = object()
        self._in_flight[key] = operation
        return partial(self._wait, key)

    def _wait(self, key: object) -> None:
        if (operation := self._in_flight.pop(key, None)) is not None:
            operation.finish()

    @contextmanager
    def running(self) -> Generator[None]:
        """Surrounds all that a rank does in one run, and raises if it has left out a wait."""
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
    """A `CommGroup` of simulated ranks.

    Each collective has a function from the inputs of all ranks to their flat results, in new
    memory.
    """

    pack_limit = 1 << 20

    def __init__(self, comm: SimulatedComm, ranks: tuple[int, ...]) -> None:
        self.comm = comm
        self.ranks = ranks

    def all_reduce(self, tensor: Tensor, reduction: Reduction) -> Wait:
        def results(tensors: list[Tensor]) -> Sequence[Tensor]:
            return [_reduced(tensors, reduction)] * len(tensors)

        name = f"all_reduce ({reduction}) of {_size(tensor)}"
        return self._start(name, tensor, results, None, tensor)

    def broadcast(self, tensor: Tensor, root: int) -> Wait:
        def results(tensors: list[Tensor]) -> Sequence[Tensor]:
            return [_copy(tensors[self.ranks.index(root)])] * len(tensors)

        name = f"broadcast from rank {root} of {_size(tensor)}"
        if self.comm.rank == root:
            return self._start(name, tensor, results, source=tensor, out=None)
        return self._start(name, tensor, results, source=None, out=tensor)

    def all_gather(self, out: Tensor, part: Tensor, sizes: Sizes) -> Wait:
        def results(parts: list[Tensor]) -> Sequence[Tensor]:
            return [torch.cat(parts)] * len(parts)

        return self._start(f"all_gather of {_size(out)}", part, results, part, out)

    def reduce_scatter(
        self, out: Tensor, parts: Tensor, sizes: Sizes, reduction: Reduction
    ) -> Wait:
        def results(tensors: list[Tensor]) -> Sequence[Tensor]:
            return _reduced(tensors, reduction).split_with_sizes(sizes)

        name = f"reduce_scatter ({reduction}) of {_size(parts)}"
        return self._start(name, parts, results, parts, out)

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
        """Meets the other ranks, and returns the wait that delivers this rank's result.

        Ranks meet only under the same `name`, so it holds all that they must agree on.
        """
        every = self.comm.scheduler.meet(self.comm.rank, self.ranks, name, value, results)
        own = every[self.ranks.index(self.comm.rank)]
        return self.comm.defer(_InFlight(name, source, out, own))


def _size(tensor: Tensor) -> str:
    return f"{tensor.numel()} x {tensor.dtype}"


def _bytes(tensor: Tensor | None) -> Tensor | None:
    """Returns a flat view of a tensor's bytes, or None if it is empty."""
    if tensor is None or not tensor.numel():
        return None
    # A lone element may have any stride, which `view` would refuse.
    flat = tensor.view(-1) if tensor.numel() > 1 else tensor.as_strided([1], [1])
    return flat.view(torch.uint8)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.view(-1).clone()


def _reduced(tensors: Sequence[Tensor], reduction: Reduction) -> Tensor:
    return reduce(COMBINE[reduction], tensors).view(-1) if len(tensors) > 1 else _copy(tensors[0])
