"""One step of a reshard, and how much it sends. Reductions count as a ring would send them."""

import math
from typing import NamedTuple

from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.dims import Axes, axes_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import ITEM_SIZES
from shardir.passes.resharding.pieces import pieces


class Collective(NamedTuple):
    """A change of layout that one op makes. The kind `SendOp` stands for a send and its receive."""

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
        ranks = self.group_size
        peers = ranks - 1
        before = self.source.largest_shard
        after = self.target.largest_shard
        if self.kind is ops.AllReduceOp:  # a reduce-scatter and then an all-gather
            return _divided_up(2 * peers * before, ranks)
        if self.kind is ops.AllGatherOp:
            return peers * before
        if self.kind is ops.ReduceScatterOp:
            return peers * after
        if self.kind is ops.AllToAllOp and self._spreads_evenly:
            return _divided_up(peers * after, ranks)
        return after if peers else 0

    @property
    def _spreads_evenly(self) -> bool:
        """Whether the axes move to other dims, so that a rank has a piece for every rank."""
        if self.source.at != self.target.at:
            return False
        moved = set(self.axes)
        for old, new in zip(self.source.dims, self.target.dims, strict=True):
            loses_axes = not moved.isdisjoint(axes_of(old))
            if loses_axes and not set(axes_of(new)) <= set(axes_of(old)) - moved:
                return False
        return True

    def sent(self, rank: int, microbatch: int = 0) -> float:
        """Returns exactly the elements that one rank sends.

        Unlike `traffic`, this visits every rank of the group, and needs fixed sizes.
        """
        coords = self.source.mesh.coords(rank, microbatch)
        ranks = self.group_size
        if ranks == 1 or self.kind is ops.RecvOp or not self.source.holds(coords):
            return 0
        own = math.prod(self.source.local_shape(coords))
        if self.kind is ops.AllReduceOp:
            return 2 * (ranks - 1) * own / ranks
        if self.kind in (ops.AllGatherOp, ops.BroadcastOp):
            return (ranks - 1) * own
        outgoing = pieces(self.source, self.target, self.axes, coords)
        return sum(piece.size for peer, piece in outgoing.items() if piece and peer != rank)


def collectives_of(op: ops.CollectiveOp) -> list[Collective]:
    """Returns a `Collective` for each tensor that the op carries. A bucket has several."""
    return [Collective(type(op), source, target) for source, target in op.layouts]


def bytes_sent(op: ops.CollectiveOp, rank: int, microbatch: int = 0) -> float:
    """Returns what running the op once adds to that rank's `Comm.sent`."""
    elements = sum(collective.sent(rank, microbatch) for collective in collectives_of(op))
    first_operand, _ = op.changes[0]  # the tensors of a bucket have one dtype
    return elements * ITEM_SIZES[first_operand.dtype]


def _divided_up(elements: int, ranks: int) -> int:
    """Divides, and rounds up."""
    return -(-elements // ranks)
