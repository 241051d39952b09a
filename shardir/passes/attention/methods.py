"""The three ways to attend over a split sequence, and the time that each is predicted to take."""

import math
from functools import cache
from typing import NamedTuple

from shardir.cluster import Cluster
from shardir.dialects.aten.attention_masks import Band, Masks
from shardir.dialects.dist.axes import Axis, AxisRole
from shardir.dialects.dist.collectives import AllGatherOp, AllToAllOp, CollectiveOp, SendOp
from shardir.dialects.dist.mesh import Mesh
from shardir.dialects.dist.types import ITEM_SIZES
from shardir.dialects.sizes import Size, always_at_most, ceildiv, chunk, estimate
from shardir.passes.cost.attention import hop_share, seen_share
from shardir.passes.cost.communication import group_cost

METHODS = ("gather", "ulysses", "ring")
"""From the simplest, which wins a tie."""

_FLOPS_A_SCORE = 4 + 10
"""For each feature of a head, forward and backward."""


def wants_stripes(masks: Masks, length: Size) -> bool:
    """Whether late queries see many more keys than early ones. Under a narrow window, blocks need fewer hops."""
    lowest, highest = estimate(tuple(masks.band))
    if lowest is not None and highest is not None:
        return 2 * (highest - lowest) >= estimate(length)
    return masks.band.is_bounded or any(comparison.relation != "eq" for comparison in masks.comparisons)


def needed_hops(band: Band, length: Size, ranks: int, is_striped: bool) -> list[int]:
    """Without those in which the band hides every rank's keys. The first two always run, so there is a merge."""
    shard = chunk(length, ranks, 0)

    def is_hidden(distance: int) -> bool:
        lowest, highest = band.between(distance * shard, 0)
        too_old = lowest is not None and always_at_most(shard, lowest)
        return too_old or (highest is not None and always_at_most(highest, -shard))

    return [hop for hop in range(ranks) if hop < 2 or is_striped or not (is_hidden(hop) and is_hidden(hop - ranks))]


class AttentionShape(NamedTuple):
    """What the choice depends on. Sizes are global and fixed."""

    rows: int
    heads: int
    groups: int
    length: int
    features: int
    dtype: str
    band: Band
    wants_stripes: bool
    has_stripes: bool
    """The inputs can be striped, so the ring need not move its operands first."""


@cache
def fastest_method(shape: AttentionShape, methods: tuple[str, ...], mesh: Mesh, axis: Axis, cluster: Cluster) -> str:
    return min(methods, key=lambda method: getattr(_Prediction(shape, mesh, axis, cluster), method)())


class _Prediction:
    """Seconds for the forward and the backward. It takes the data axes to split the rows, and `tp` the heads."""

    def __init__(self, shape: AttentionShape, mesh: Mesh, axis: Axis, cluster: Cluster) -> None:
        self.shape, self.mesh, self.axis, self.cluster = shape, mesh, axis, cluster
        rows, tp = ceildiv(shape.rows, mesh.size_for(AxisRole.DATA)), mesh.size_for(AxisRole.TENSOR)
        self.heads, self.groups = ceildiv(shape.heads, tp), ceildiv(shape.groups, tp)
        self.shard = ceildiv(shape.length, axis.size)
        head_bytes = rows * self.shard * shape.features * ITEM_SIZES[shape.dtype]
        self.q_bytes, self.kv_bytes = self.heads * head_bytes, 2 * self.groups * head_bytes
        self.per_score = _FLOPS_A_SCORE * rows * shape.features / cluster.flops(shape.dtype)

    def gather(self) -> float:
        band, length = self.shape.band, self.shape.length
        share = max(seen_share(band.between(start, 0), self.shard, length) for start in (0, length - self.shard))
        gathers = 3 * self._sending(AllGatherOp, self.kv_bytes * (self.axis.size - 1))  # one is a reduce-scatter
        return self.per_score * self.heads * self.shard * length * share + gathers

    def ulysses(self) -> float:
        ranks, length, repeats = self.axis.size, self.shape.length, self.heads // self.groups or 1
        heads = min(ceildiv(self.groups, ranks) * repeats, ceildiv(repeats, ranks) * self.groups)
        return self.per_score * heads * length**2 * seen_share(self.shape.band, length, length) + self._transposing()

    def ring(self) -> float:
        shape, ranks = self.shape, self.axis.size
        hops = needed_hops(shape.band, shape.length, ranks, shape.wants_stripes)
        shares = [hop_share(shape.band, hop, ranks, self.shard, shape.wants_stripes) for hop in hops]
        work = [self.per_score * self.heads * self.shard**2 * share for share in shares]
        messages = 3 * self._sending(SendOp, self.kv_bytes)
        exposed = sum(max(messages - seconds, messages * (1 - self.cluster.overlap)) for seconds in work[1:])
        merging = (len(hops) - 1) * (8 * self.cluster.launch + 16 * self.q_bytes / self.cluster.memory_bandwidth)
        dealing = self._transposing() if shape.wants_stripes and not shape.has_stripes else 0
        return math.fsum(work) + exposed + merging + dealing

    def _transposing(self) -> float:
        """An all-to-all of the operands and one of the results, in each phase."""
        sent = 1 - 1 / self.axis.size
        return 2 * sum(self._sending(AllToAllOp, sent * size) for size in (self.q_bytes + self.kv_bytes, self.q_bytes))

    def _sending(self, kind: type[CollectiveOp], sent_bytes: float) -> float:
        return sum(group_cost(kind, self.mesh, (self.axis,), sent_bytes, self.cluster))
