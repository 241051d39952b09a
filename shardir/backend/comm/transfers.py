"""One rank's side of each collective of a reshard, planned once and run at every step.

A transfer starts when it is called, and returns a function that waits and gives the results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import torch

from shardir.backend.comm.interface import Comm, Wait
from shardir.backend.comm.packing import FlatBuffer, Packing, Tensors, concatenate
from shardir.backend.comm.regions import region_of
from shardir.backend.comm.shards import identity_of
from shardir.caches import shape_cache
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.dims import Axes
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Coords
from shardir.passes.resharding import Collective, plan
from shardir.passes.resharding.pieces import pieces, shared

Pending = Callable[[], Tensors]


class Transfer:
    """Collectives of one kind and one dtype, on the rank at `coords`. What the rank does not hold is `tensor([])`."""

    def __init__(
        self,
        collectives: Sequence[Collective],
        dtype: torch.dtype,
        coords: Coords,
        comm: Comm,
        axes: Axes | None = None,
    ) -> None:
        """`axes` is for layouts whose symbols have got their values: a dim of size 0 no longer names its axes."""
        self.collectives, self.coords, self.comm, self.dtype = collectives, coords, comm, dtype
        self.source, self.target = collectives[0].source, collectives[0].target
        self.axes = collectives[0].axes if axes is None else axes
        self.shapes = [each.target.held_shape(coords) for each in collectives]
        self.takes_part = self.source.holds(coords) or self.target.holds(coords)
        self.prepare()

    def prepare(self) -> None:
        pass

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        """`into` may provide contiguous memory for the results, which only a gather uses."""
        raise NotImplementedError

    def _packing(self, pairs: Iterable[tuple[Layout, Layout]], aligned: bool = False) -> Packing:
        return _packing(tuple(pairs), self.axes, tuple(self.coords.items()), self.dtype if aligned else None)


class Slice(Transfer):
    """The results may be views."""

    def prepare(self) -> None:
        found = (shared(each.source, self.coords, each.target, self.coords) for each in self.collectives)
        self.regions = [piece and region_of(piece) for piece in found]

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        parts = zip(tensors, self.regions, self.shapes, strict=True)
        results = [region.read(tensor) if region else tensor.new_empty(shape) for tensor, region, shape in parts]
        return lambda: results


class ToPartial(Transfer):
    """A result may be its operand."""

    def prepare(self) -> None:
        found = (
            shared(s.target, self.coords, s.source, self.coords) if self._counts(s) else None for s in self.collectives
        )
        self.regions = [piece and region_of(piece) for piece in found]

    def _counts(self, each: Collective) -> bool:
        """Of a sum's copies, only the first may count."""
        copies = set(each.source.replica_axes).intersection(each.target.partial)
        return each.target.reduction != "sum" or not any(self.coords[axis.name] for axis in copies)

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        results = list(tensors)
        for i, (each, region) in enumerate(zip(self.collectives, self.regions, strict=True)):
            if not (region and region.is_all):
                results[i] = tensors[i].new_full(self.shapes[i], identity_of(each.target.reduction, self.dtype))
                if region:
                    region.write(results[i], tensors[i])
        return lambda: results


class GroupTransfer(Transfer):
    def prepare(self) -> None:
        self.group = self.comm.group(self.source.mesh, self.axes)
        self.index = self.group.ranks.index(self.comm.rank)
        self.bucket = FlatBuffer(self.shapes, self.dtype)
        """How the results lie in a buffer that they share."""

    def _count(self, tensor: torch.Tensor, elements: float) -> None:
        self.comm.sent += elements * tensor.element_size()


class AllReduce(GroupTransfer):
    """One contiguous operand is reduced in place. The results of several are views of one new buffer."""

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        if len(tensors) == 1:
            return self.in_place(tensors[0], tensors)
        buffer = self.bucket.pack(tensors)
        return self.in_place(buffer, self.bucket.views(buffer))

    def in_place(self, buffer: torch.Tensor, views: Tensors) -> Pending:
        self._count(buffer, 2 * self.bucket.payload * (len(self.group.ranks) - 1) / len(self.group.ranks))
        wait = self.group.all_reduce(buffer, self.source.reduction)
        if len(views) == 1:
            return _then(wait, views)

        def finish() -> Tensors:
            wait()
            # A loss that the caller keeps must not keep a bucket of gradients alive.
            return [view if view.dim() else view.clone() for view in views]

        return finish


class Broadcast(GroupTransfer):
    """On the rank that has them, a result may be its operand."""

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        root = self.source.mesh.rank_at({**self.coords, **{axis.name: index for axis, index in self.source.at}})
        if root == self.comm.rank:
            buffer = self.bucket.pack(tensors)
            self._count(buffer, self.bucket.payload * (len(self.group.ranks) - 1))
        else:
            buffer = tensors[0].new_empty(self.bucket.total)
        return _then(self.group.broadcast(buffer, root), self.bucket.views(buffer))


class AllGather(GroupTransfer):
    def prepare(self) -> None:
        super().prepare()
        self.incoming = self._packing((each.target, each.source) for each in self.collectives)

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        part, incoming = concatenate(tensors), self.incoming
        self._count(part, part.numel() * (len(self.group.ranks) - 1))
        buffer = into[0].view(-1) if into and incoming.is_flat else part.new_empty(incoming.total)
        return _unpacked(self.group.all_gather(buffer, part, incoming.sizes), incoming, buffer, into)


class ReduceScatter(GroupTransfer):
    def prepare(self) -> None:
        super().prepare()
        self.outgoing = self._packing(((each.source, each.target) for each in self.collectives), aligned=True)

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        parts, sizes = self.outgoing.pack(tensors), self.outgoing.sizes
        buffer = parts.new_empty(sizes[self.index])
        self._count(parts, sum(self.outgoing.payloads) - self.bucket.payload)
        wait = self.group.reduce_scatter(buffer, parts, sizes, self.source.reduction)
        return _then(wait, self.bucket.views(buffer))


class AllToAll(GroupTransfer):
    def prepare(self) -> None:
        super().prepare()
        self.outgoing = self._packing((each.source, each.target) for each in self.collectives)
        self.incoming = self._packing((each.target, each.source) for each in self.collectives)

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        parts, sizes = self.outgoing.pack(tensors), self.outgoing.sizes
        buffer = parts.new_empty(self.incoming.total)
        self._count(parts, parts.numel() - sizes[self.index])
        return _unpacked(self.group.all_to_all(buffer, parts, self.incoming.sizes, sizes), self.incoming, buffer, None)


class Send(Transfer):
    """The operand must never change afterwards. Peers go in ascending order, here and in `Recv`, so no cycle blocks."""

    def prepare(self) -> None:
        found = pieces(self.source, self.target, self.axes, self.coords)
        self.regions = {peer: region_of(piece) for peer, piece in found.items() if piece}

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        for peer, region in self.regions.items():
            part = region.read(tensors[0]).contiguous()
            self.comm.sent += part.nbytes
            self.comm.send(part, peer)
        token = tensors[0].new_empty(0)
        return lambda: [token]


class Recv(Transfer):
    def prepare(self) -> None:
        found = pieces(self.target, self.source, self.axes, self.coords)
        self.peers = list(found)
        self.incoming = Packing(self.shapes, [list(found.values())])

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        buffer = tensors[0].new_empty(self.incoming.total)
        parts = zip(self.peers, buffer.split_with_sizes(self.incoming.sizes), strict=True)
        waits = [self.comm.recv(part, peer) for peer, part in parts if part.numel()]
        return _unpacked(lambda: [wait() for wait in waits], self.incoming, buffer, None)


TRANSFERS: dict[type[ops.CollectiveOp], type[Transfer]] = {
    ops.SliceOp: Slice,
    ops.ToPartialOp: ToPartial,
    ops.AllReduceOp: AllReduce,
    ops.BroadcastOp: Broadcast,
    ops.AllGatherOp: AllGather,
    ops.ReduceScatterOp: ReduceScatter,
    ops.AllToAllOp: AllToAll,
    ops.SendOp: Send,
    ops.RecvOp: Recv,
}


def reshard(shard: torch.Tensor, source: Layout, target: Layout, comm: Comm) -> torch.Tensor:
    """A reshard outside any graph, on every rank of the mesh. The result may be a view of the operand."""
    for transfer in _transfers(source, target, shard.dtype, comm):
        given = shard.clone(memory_format=torch.contiguous_format) if isinstance(transfer, AllReduce | Send) else shard
        shard = transfer([given])()[0] if transfer.takes_part else shard.new_empty(0)
    return shard


@lru_cache(maxsize=256)
def _transfers(source: Layout, target: Layout, dtype: torch.dtype, comm: Comm) -> list[Transfer]:
    return [
        TRANSFERS[kind]([each._replace(kind=kind)], dtype, source.mesh.coords(comm.rank), comm)
        for each in plan(source, target)
        for kind in ((ops.SendOp, ops.RecvOp) if each.kind is ops.SendOp else (each.kind,))
    ]


@shape_cache
def _packing(
    pairs: tuple[tuple[Layout, Layout], ...],
    axes: Axes,
    place: tuple[tuple[str, int], ...],
    aligned_as: torch.dtype | None,
) -> Packing:
    """This visits every rank of the group, so repeated layers share it."""
    coords = dict(place)
    rows = {pair: list(pieces(*pair, axes, coords).values()) for pair in set(pairs)}
    return Packing([mine.held_shape(coords) for mine, _ in pairs], [rows[pair] for pair in pairs], aligned_as)


def _then(wait: Wait, results: Tensors) -> Pending:
    def finish() -> Tensors:
        wait()
        return results

    return finish


def _unpacked(wait: Wait, packing: Packing, buffer: torch.Tensor, into: Tensors | None) -> Pending:
    def finish() -> Tensors:
        wait()
        return (into or [buffer.view(packing.shapes[0])]) if packing.is_flat else packing.unpack(buffer, into)

    return finish
