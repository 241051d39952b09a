"""Counts the share of its scores that attention computes. Kernels skip what a band hides."""

from collections.abc import Sequence
from functools import cache

from shardir.dialects.aten.attention_masks import Band
from shardir.dialects.aten.attention_shards import ring_of
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.types import Tensor
from shardir.dialects.rules.op import RuledOp
from shardir.dialects.sizes import estimate


def seen_share(band: Band, queries: int, keys: int) -> float:
    """Returns the share of a `queries x keys` matrix within the band: about 0.5 if causal."""

    def triangle(side: int) -> int:
        return max(side, 0) * (side + 1) // 2

    def up_to(diagonal: int) -> int:
        """Counts the scores on and below a diagonal.

        They are a triangle, less its parts above the first row and past the last key.
        """
        side = queries + diagonal
        above = triangle(diagonal)
        past = triangle(side - keys)
        both = triangle(diagonal - keys)
        return triangle(side) - above - past + both

    if not queries * keys:
        return 0
    lowest, highest = estimate(tuple(band))
    seen = up_to(keys if highest is None else highest) - (
        0 if lowest is None else up_to(lowest - 1)
    )
    return max(seen, 0) / (queries * keys)


def computed_share(op: RuledOp, tensors: Sequence[Tensor]) -> float:
    """Returns the share of its local scores that the busiest rank computes.

    `tensors` are the op's operands and results, in the layouts that are being costed.
    """
    query, key = tensors[:2] if op.name == "aten.attention" else tensors[1:3]
    return _busiest_share(Band.of(op.args), op.arg("hop"), query, key)


@cache
def _busiest_share(band: Band, hop: int | None, query: Tensor, key: Tensor) -> float:
    length, keys = estimate((query.shape[2], key.shape[2]))
    dim = query.layout.dims[2] if query.layout else algebra.whole(length)
    queries = estimate(algebra.local_size(dim, {axis.name: 0 for axis in algebra.axes_of(dim)}))
    if hop is None or (ring := ring_of(dim)) is None:
        return busiest_block_share(band, queries, length, keys)
    axis, is_striped = ring
    return hop_share(band, hop, axis.size, queries, is_striped)


def busiest_block_share(band: Band, queries: int, length: int, keys: int) -> float:
    """Returns the larger share of the first and the last block of `queries` in a sequence."""
    starts = (0, length - queries)
    return max(seen_share(band.between(start, 0), queries, keys) for start in starts)


def hop_share(band: Band, hop: int, ranks: int, shard: int, is_striped: bool) -> float:
    """Returns the share of one hop's scores that the busiest rank of a ring computes.

    A rank's keys are from `hop` ranks before it, or where the ring wraps around, from after it.
    """
    distances = (hop, hop - ranks) if hop else (0,)
    if is_striped:
        bands = [band.between(distance, 0, ranks) for distance in distances]
    else:
        bands = [band.between(distance * shard, 0) for distance in distances]
    return max(seen_share(each, shard, shard) for each in bands)
