"""The ways to save memory on one stage, in order: each is the cheapest, for each byte, that lowers the peak so far."""

import math
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from xdsl.ir import Operation

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import tensor_of
from shardir.options.cluster import Cluster
from shardir.passes.budget.lives import Life, Lives
from shardir.passes.cost.compute import op_seconds
from shardir.passes.cost.timing import transfer_seconds
from shardir.passes.tiling.regions import WideRegion
from shardir.passes.tiling.rows import tensors_of
from shardir.passes.training.regather import is_gather
from shardir.passes.training.repeating import is_repeatable

MAX_CHAIN = 64
"""The most values that are made again only to lead up to one."""

MOST_TILES = 256


class Move(NamedTuple):
    seconds: float
    """What it adds to each microbatch."""
    peak: float
    """Once it and those before it are made."""
    dropped: Sequence[Life] = ()
    region: WideRegion | None = None
    tiles: int = 1


class _Drop(NamedTuple):
    chain: list[Life]
    """The kept value, and those that lead up to it and that nothing keeps."""
    seconds: float
    added_bytes: float
    """Of the values that must be kept in its place."""


class Frontier:
    def __init__(
        self, lives: Lives, regions: Mapping[WideRegion, bool], may_drop: bool, cluster: Cluster
    ) -> None:
        """Each of the `regions` comes with whether its tiles would compute anything twice."""
        self.lives, self.cluster = lives, cluster
        self.regions = {
            region: repeats for region, repeats in regions.items() if region.first in lives.of
        }
        self.counts = dict.fromkeys(self.regions, 1)
        self.may_drop = may_drop
        kept = [life.bytes for life in lives.all if life.is_kept]
        self.least_gain = max(sum(kept) / (len(kept) or 1) / 64, 1)
        self._repeated: set[Operation] = set()
        self._drops = {
            life: self._ways_to_drop(life) for life in lives.all if life.is_kept and may_drop
        }

    def __iter__(self) -> Iterator[Move]:
        """Begins with the move that changes nothing."""
        yield Move(0, self.lives.peak)
        while True:
            position = self.lives.fullest
            drops = (
                (way.seconds / gain, way)
                for way, gain in self._drops_at(position)
                if gain >= self.least_gain
            )
            drop_price, drop = min(drops, key=itemgetter(0), default=(math.inf, None))
            tilings = ((self._price(region, position), region) for region in self.regions)
            tile_price, region = min(tilings, key=itemgetter(0), default=(math.inf, None))
            if drop and drop_price < tile_price:
                self._drop(drop)
                yield Move(drop.seconds, self.lives.peak, drop.chain)
            elif region and tile_price < math.inf:
                yield self._tile(region)
            else:
                return

    # Recomputation

    def _drops_at(self, position: int) -> Iterator[tuple[_Drop, float]]:
        """Each way to drop a value, with the bytes that it frees at `position`."""
        for life, ways in self._drops.items():
            assert life.needed is not None
            copies = self.lives.in_flight - 1 + (life.last_use < position < life.needed[0])
            yield from ((way, copies * (life.bytes - way.added_bytes)) for way in ways if copies)

    def _ways_to_drop(self, life: Life) -> list[_Drop]:
        """By its op alone, as for a widening cast whose operand is kept instead, or all the way from what is kept."""
        return (
            [self._way(life, limit) for limit in (1, MAX_CHAIN)]
            if is_repeatable(life.value.op)
            else []
        )

    def _way(self, first: Life, limit: int) -> _Drop:
        chain, added = [first], dict[Life, None]()
        for life in chain:
            for operand in self.lives.operands_of(life.value.op):
                if operand.needed is None and operand not in chain:
                    op = operand.value.op
                    if is_gather(op) or (len(chain) < limit and is_repeatable(op)):
                        chain.append(operand)
                    else:
                        added[operand] = None
        ops = dict.fromkeys(life.value.op for life in chain)
        seconds = sum(self._seconds(op) for op in ops if op not in self._repeated)
        return _Drop(chain, seconds, sum(life.bytes for life in added))

    def _seconds(self, op: Operation) -> float:
        if isinstance(op, AtenOp):
            return op_seconds(op, self.cluster)
        # The backward pass gathers a weight anyway.
        is_shared = is_gather(op) and not self.lives.operands_of(op)
        return (
            transfer_seconds(op, self.cluster) if isinstance(op, ReshardOp) and not is_shared else 0
        )

    def _drop(self, way: _Drop) -> None:
        touched = dict.fromkeys(
            other for life in way.chain for other in (life, *self.lives.operands_of(life.value.op))
        )
        newly_kept = [life for life in touched if life.needed is None and life not in way.chain]
        self.lives.drop(way.chain, way.chain[0])
        self._repeated.update(life.value.op for life in way.chain)
        self._drops.pop(way.chain[0], None)
        ops = {life.value.op for life in touched}
        stale = [
            life
            for life, ways in self._drops.items()
            if any(x.value.op in ops for w in ways for x in w.chain)
        ]
        for life in (
            (*stale, *sorted(newly_kept, key=lambda life: life.born)) if self.may_drop else ()
        ):
            self._drops[life] = self._ways_to_drop(life)

    # Tiles

    def _wide(self, region: WideRegion) -> list[Life]:
        return list(
            dict.fromkeys(self.lives.of[value] for value in region.wide if value in self.lives.of)
        )

    def _next_count(self, region: WideRegion) -> int:
        """At first a tile is as large as the largest tensor that its loop holds anyway. Then it halves."""
        count = 2 * self.counts[region]
        if count == 2:
            others = (x for op in region.cuts for x in tensors_of(op) if x not in region.wide)
            ratio = tensor_of(region.first).max_bytes / max(
                1, *(tensor_of(x).max_bytes for x in others)
            )
            count = max(1 << round(math.log2(max(ratio, 1))), 2)
        return min(count, region.most_tiles, MOST_TILES)

    def _price(self, region: WideRegion, position: int) -> float:
        """The seconds for each byte that more tiles free. A first tiling that repeats nothing goes before all else."""
        old, wide = self.counts[region], self._wide(region)
        live = sum(
            life.bytes * (life.is_live(position) + (self.lives.in_flight - 1) * life.is_kept)
            for life in wide
        )
        if not live or (new := self._next_count(region)) <= old:
            return math.inf
        gain = live * (1 - old / new)
        if gain < max(self.least_gain, self.lives.peak / 200):
            return math.inf
        if old == 1 and not self.regions[region]:
            return 0
        repeated = sum(
            self._way(life, MAX_CHAIN).seconds for life in wide if life.is_kept and old == 1
        )
        return (repeated + self._overhead(region, new - old)) / gain

    def _overhead(self, region: WideRegion, tiles: int) -> float:
        """Each tile launches the kernels again, reads the weights, and adds to their gradients."""
        traffic = 2 * region.border_bytes(with_rows=False) / self.cluster.memory_bandwidth
        return tiles * (len(region.cuts) * self.cluster.launch + traffic)

    def _tile(self, region: WideRegion) -> Move:
        old, new = self.counts[region], self._next_count(region)
        seconds = self._overhead(region, new - old)
        for life in self._wide(region):
            if life.is_kept and self.regions[region]:
                way = self._way(life, MAX_CHAIN)
                self._drop(way)
                seconds += way.seconds
            self._drops.pop(life, None)
            self.lives.shrink(life, old / new)
        self.counts[region] = new
        return Move(seconds, self.lives.peak, region=region, tiles=new)
