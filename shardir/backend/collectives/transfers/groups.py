"""The collectives in which a whole group of ranks takes part. Several tensors share one buffer."""

from __future__ import annotations

import torch

from shardir.backend.collectives.packing import FlatBuffer, Tensors
from shardir.backend.collectives.transfers.base import Pending, Transfer, after, unpacked_after


class GroupTransfer(Transfer):
    """A transfer among the ranks that differ only along its axes."""

    def prepare(self) -> None:
        self.group = self.comm.group(self.source.mesh, self.axes)
        self.index = self.group.ranks.index(self.comm.rank)
        self.bucket = FlatBuffer(self.shapes, self.dtype)
        """How the results lie in a buffer that they share."""

    def _count_sent(self, tensor: torch.Tensor, elements: float) -> None:
        self.comm.sent += elements * tensor.element_size()


class AllReduce(GroupTransfer):
    """Reduces partial values, and leaves the result on every rank.

    A single operand must be contiguous, and is reduced in place. The results of several are views
    of one new buffer.
    """

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        if len(tensors) == 1:
            return self.in_place(tensors[0], tensors)
        buffer = self.bucket.pack(tensors)
        return self.in_place(buffer, self.bucket.views(buffer))

    def in_place(self, buffer: torch.Tensor, views: Tensors) -> Pending:
        """Reduces a buffer that already holds the operands, as its `views`."""
        ranks = len(self.group.ranks)
        self._count_sent(buffer, 2 * self.bucket.payload * (ranks - 1) / ranks)
        wait = self.group.all_reduce(buffer, self.source.reduction)
        if len(views) == 1:
            return after(wait, views)

        def finish() -> Tensors:
            wait()
            # A loss that the caller keeps must not keep a bucket of gradients alive.
            return [view if view.dim() else view.clone() for view in views]

        return finish


class Broadcast(GroupTransfer):
    """Copies tensors from the one rank that has them. There, a result may be its operand."""

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        holder = {axis.name: index for axis, index in self.source.at}
        root = self.source.mesh.rank_at({**self.coords, **holder})
        if root == self.comm.rank:
            buffer = self.bucket.pack(tensors)
            self._count_sent(buffer, self.bucket.payload * (len(self.group.ranks) - 1))
        else:
            buffer = tensors[0].new_empty(self.bucket.total)
        return after(self.group.broadcast(buffer, root), self.bucket.views(buffer))


class AllGather(GroupTransfer):
    """Joins the shards of all ranks, on every rank."""

    def prepare(self) -> None:
        super().prepare()
        self.incoming = self._packing((each.target, each.source) for each in self.collectives)

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        incoming = self.incoming
        first = tensors[0]
        buffer = into[0].view(-1) if into and incoming.is_flat else first.new_empty(incoming.total)
        if len(tensors) == 1:
            part = first.contiguous().view(-1)
        else:  # packed where it belongs, which saves a buffer and a copy
            part = buffer.split_with_sizes(incoming.sizes)[self.index]
            torch.cat([tensor.reshape(-1) for tensor in tensors], out=part)
        self._count_sent(part, part.numel() * (len(self.group.ranks) - 1))
        wait = self.group.all_gather(buffer, part, incoming.sizes)
        return unpacked_after(wait, incoming, buffer, into)


class ReduceScatter(GroupTransfer):
    """Reduces partial values, and leaves each rank its shard of the result."""

    def prepare(self) -> None:
        super().prepare()
        pairs = ((each.source, each.target) for each in self.collectives)
        # Aligned, since the results are views of the part that arrives.
        self.outgoing = self._packing(pairs, aligned=True)

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        parts = self.outgoing.pack(tensors)
        sizes = self.outgoing.sizes
        buffer = parts.new_empty(sizes[self.index])
        self._count_sent(parts, sum(self.outgoing.payloads) - self.bucket.payload)
        wait = self.group.reduce_scatter(buffer, parts, sizes, self.source.reduction)
        return after(wait, self.bucket.views(buffer))


class AllToAll(GroupTransfer):
    """Moves a split from one dim to another: every rank sends a piece to every other."""

    def prepare(self) -> None:
        super().prepare()
        self.outgoing = self._packing((each.source, each.target) for each in self.collectives)
        self.incoming = self._packing((each.target, each.source) for each in self.collectives)

    def __call__(self, tensors: Tensors, into: Tensors | None = None) -> Pending:
        parts = self.outgoing.pack(tensors)
        sizes = self.outgoing.sizes
        buffer = parts.new_empty(self.incoming.total)
        self._count_sent(parts, parts.numel() - sizes[self.index])
        wait = self.group.all_to_all(buffer, parts, self.incoming.sizes, sizes)
        return unpacked_after(wait, self.incoming, buffer, None)
