"""The three ways to attend over a split sequence, and the time that each is predicted to take.

- "gather" gives every rank all keys and values.
- "ulysses" trades the split sequence for split heads, by all-to-all.
- "ring" passes keys and values from rank to rank.
"""

import math
from functools import cache
from typing import NamedTuple

from shardir.dialects.aten.attention_masks import Band, Masks
from shardir.dialects.dist.axes import Axis, AxisRole
from shardir.dialects.dist.collectives import AllGatherOp, AllToAllOp, CollectiveOp, SendOp
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.types import ITEM_SIZES
from shardir.dialects.sizes import Size, always_at_most, ceildiv, chunk, estimate
from shardir.options.cluster import Cluster
from shardir.passes.cost.attention import busiest_block_share, hop_share, seen_share
from shardir.passes.cost.communication import group_cost

METHODS = ("gather", "ulysses", "ring")
"""The methods, from the simplest on, since the first wins a tie."""

_FLOPS_A_SCORE = 4 + 10
"""The flops for each score and each feature of a head: 4 in the forward, 10 in the backward."""


def wants_stripes(masks: Masks, length: Size) -> bool:
    """Returns whether late queries see many more keys than early ones, so stripes pay off.

    Under a narrow window they do not, and blocks need fewer hops.
    """
    lowest, highest = estimate(tuple(masks.band))
    if lowest is not None and highest is not None:
        return 2 * (highest - lowest) >= estimate(length)
    return masks.band.is_bounded or any(
        comparison.relation != "eq" for comparison in masks.comparisons
    )


def needed_hops(band: Band, length: Size, ranks: int, is_striped: bool) -> list[int]:
    """Returns the hops of a ring, without those in which the band hides every rank's keys.

    The first two always run, so that there is a merge.
    """
    shard = chunk(length, ranks, 0)

    def is_hidden(distance: int) -> bool:
        lowest, highest = band.between(distance * shard, 0)
        too_old = lowest is not None and always_at_most(shard, lowest)
        return too_old or (highest is not None and always_at_most(highest, -shard))

    def is_needed(hop: int) -> bool:
        return hop < 2 or is_striped or not (is_hidden(hop) and is_hidden(hop - ranks))

    return list(filter(is_needed, range(ranks)))


class AttentionShape(NamedTuple):
    """All that the choice of a method depends on. Sizes are global, and are numbers."""

    rows: int
    heads: int
    groups: int
    """The heads of the keys and values."""
    length: int
    features: int
    dtype: str
    band: Band
    wants_stripes: bool
    has_stripes: bool
    """Whether the inputs can be striped, so the ring need not move its operands first."""


@cache
def fastest_method(
    shape: AttentionShape, methods: tuple[str, ...], mesh: Mesh, axis: Axis, cluster: Cluster
) -> str:
    prediction = _Prediction(shape, mesh, axis, cluster)
    seconds = {"gather": prediction.gather, "ulysses": prediction.ulysses, "ring": prediction.ring}
    return min(methods, key=lambda method: seconds[method]())


class _Prediction:
    """Predicts each method's seconds on one rank, for the forward and the backward together.

    No layouts exist yet, so it takes the data axes to split the rows, and `tp` the heads.
    """

    def __init__(self, shape: AttentionShape, mesh: Mesh, axis: Axis, cluster: Cluster) -> None:
        self.shape = shape
        self.mesh = mesh
        self.axis = axis
        self.cluster = cluster
        rows = ceildiv(shape.rows, mesh.size_for(AxisRole.DATA))
        tp = mesh.size_for(AxisRole.TENSOR)
        self.heads = ceildiv(shape.heads, tp)
        self.groups = ceildiv(shape.groups, tp)
        self.shard = ceildiv(shape.length, axis.size)
        head_bytes = rows * self.shard * shape.features * ITEM_SIZES[shape.dtype]
        self.q_bytes = self.heads * head_bytes
        self.kv_bytes = 2 * self.groups * head_bytes
        self.per_score = _FLOPS_A_SCORE * rows * shape.features / cluster.flops(shape.dtype)

    def gather(self) -> float:
        length = self.shape.length
        share = busiest_block_share(self.shape.band, self.shard, length, length)
        # Keys and values are gathered in each phase, and their gradients are reduce-scattered.
        gathers = 3 * self._sending(AllGatherOp, self.kv_bytes * (self.axis.size - 1))
        return self.per_score * self.heads * self.shard * length * share + gathers

    def ulysses(self) -> float:
        ranks = self.axis.size
        length = self.shape.length
        repeats = self.heads // self.groups or 1
        heads = min(ceildiv(self.groups, ranks) * repeats, ceildiv(repeats, ranks) * self.groups)
        share = seen_share(self.shape.band, length, length)
        return self.per_score * heads * length**2 * share + self._transposing()

    def ring(self) -> float:
        """Adds up the hops, the messages that they do not hide, the merges and the striping."""
        shape = self.shape
        ranks = self.axis.size
        hops = needed_hops(shape.band, shape.length, ranks, shape.wants_stripes)
        shares = [
            hop_share(shape.band, hop, ranks, self.shard, shape.wants_stripes) for hop in hops
        ]
        work = [self.per_score * self.heads * self.shard**2 * share for share in shares]
        # In each hop, keys and values travel in both phases, and their gradients go back.
        messages = 3 * self._sending(SendOp, self.kv_bytes)
        never_hidden = messages * (1 - self.cluster.overlap)
        exposed = sum(max(messages - seconds, never_hidden) for seconds in work[1:])
        one_merge = 8 * self.cluster.launch + 16 * self.q_bytes / self.cluster.memory_bandwidth
        merging = (len(hops) - 1) * one_merge
        dealing = self._transposing() if shape.wants_stripes and not shape.has_stripes else 0
        return math.fsum(work) + exposed + merging + dealing

    def _transposing(self) -> float:
        """Returns the time of all-to-alls of the operands and the results, in both phases."""
        sent = 1 - 1 / self.axis.size
        operands = self._sending(AllToAllOp, sent * (self.q_bytes + self.kv_bytes))
        results = self._sending(AllToAllOp, sent * self.q_bytes)
        return 2 * (operands + results)

    def _sending(self, kind: type[CollectiveOp], sent_bytes: float) -> float:
        return sum(group_cost(kind, self.mesh, (self.axis,), sent_bytes, self.cluster))
