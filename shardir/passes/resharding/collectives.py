"""The collectives that a reshard lowers to, and how much each sends. Reductions count as a ring would send them."""

import math
from typing import NamedTuple

from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.dims import Axes, axes_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import ITEM_SIZES
from shardir.passes.resharding.pieces import pieces


class Collective(NamedTuple):
    """A change of layout that one op makes. The kind `SendOp` stands for the send and its receive."""

    kind: type[ops.CollectiveOp]
    source: Layout
    target: Layout

    @property
    def axes(self) -> Axes:
        """The axes along which data moves: none, if the collective is local."""
        return self.kind.axes_between(self.source, self.target)

    @property
    def group_size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def traffic(self) -> int:
        """The elements that a busy rank sends, estimated from the largest shards alone."""
        n, before, after = self.group_size, self.source.largest_shard, self.target.largest_shard
        if self.kind is ops.AllReduceOp:
            return -(-2 * (n - 1) * before // n)
        if self.kind is ops.AllGatherOp:
            return (n - 1) * before
        if self.kind is ops.ReduceScatterOp:
            return (n - 1) * after
        if self.kind is ops.AllToAllOp and self._spreads_evenly:
            return -(-(n - 1) * after // n)
        return after if n > 1 else 0

    @property
    def _spreads_evenly(self) -> bool:
        """Whether the axes move to other dims, so that each rank has a piece for every rank, itself included."""
        moved = set(self.axes)
        return self.source.at == self.target.at and all(
            moved.isdisjoint(axes_of(old)) or set(axes_of(new)) <= set(axes_of(old)) - moved
            for old, new in zip(self.source.dims, self.target.dims, strict=True)
        )

    def sent(self, rank: int, microbatch: int = 0) -> float:
        """Exactly the elements that one rank sends. This visits every rank of its group, and needs fixed sizes."""
        coords, n = self.source.mesh.coords(rank, microbatch), self.group_size
        if n == 1 or self.kind is ops.RecvOp or not self.source.holds(coords):
            return 0
        own = math.prod(self.source.local_shape(coords))
        if self.kind is ops.AllReduceOp:
            return 2 * (n - 1) * own / n
        if self.kind is ops.AllGatherOp or self.kind is ops.BroadcastOp:
            return (n - 1) * own
        outgoing = pieces(self.source, self.target, self.axes, coords)
        return sum(piece.size for peer, piece in outgoing.items() if piece and peer != rank)


def collectives_of(op: ops.CollectiveOp) -> list[Collective]:
    """One for each tensor that the op carries."""
    return [Collective(type(op), source, target) for source, target in op.layouts]


def bytes_sent(op: ops.CollectiveOp, rank: int, microbatch: int = 0) -> float:
    """What running the op once adds to that rank's `Comm.sent`."""
    elements = sum(collective.sent(rank, microbatch) for collective in collectives_of(op))
    return elements * ITEM_SIZES[op.changes[0][0].dtype]
