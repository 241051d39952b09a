"""The ways to save memory on one stage, in order of price.

A move drops a value, which the backward pass then computes again or fetches from the host, or gives
a region more tiles. Each is the one that lowers the peak so far for the fewest seconds a byte.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from xdsl.ir import Operation

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.types import tensor_of
from shardir.options.cluster import Cluster
from shardir.options.definitions import Options
from shardir.passes.budget.lives import Life, Lives
from shardir.passes.cost.compute import op_seconds
from shardir.passes.cost.timing import transfer_seconds
from shardir.passes.offloading.offload_activations import can_offload
from shardir.passes.tiling.regions import WideRegion
from shardir.passes.tiling.rows import tensors_of
from shardir.passes.training.regather import is_gather
from shardir.passes.training.repeating import is_repeatable

MAX_CHAIN = 64
"""The most values that are made again only to lead up to one."""

MOST_TILES = 256


class Move(NamedTuple):
    """One step towards less memory: the values that it drops, or a region's new number of tiles."""

    seconds: float
    """What it adds to each microbatch."""
    peak: float
    """The stage's peak once this move and those before it are made."""
    dropped: Sequence[Life] = ()
    region: WideRegion | None = None
    tiles: int = 1
    offloads: bool = False
    """Whether the value that it drops rests on the host."""
    repeat: int = 0
    """The layer of a stack in which it drops the values. Moves for the earlier layers precede it."""


class _Drop(NamedTuple):
    """One way to free a value that is kept for the backward pass."""

    chain: list[Life]
    """The kept value, and those that lead up to it and that nothing keeps."""
    seconds: float
    """For all the layers that the value stands for."""
    added_bytes: float
    """The size of the values that must be kept in its place."""
    offloads: bool = False


class Frontier:
    """Iterates over the moves of one stage, and makes each in `lives` as it goes."""

    def __init__(
        self, lives: Lives, regions: Mapping[WideRegion, bool], options: Options, cluster: Cluster
    ) -> None:
        """Each of the `regions` comes with whether its tiles would compute anything twice."""
        self.lives = lives
        self.cluster = cluster
        self.regions = {
            region: repeats for region, repeats in regions.items() if region.first in lives.of
        }
        self.counts = dict.fromkeys(self.regions, 1)
        """The number of tiles that each region has so far."""
        self.may_repeat = options.drops_tensors
        self.may_offload = options.chooses_offload
        kept = [life.bytes for life in lives.all if life.is_kept]
        mean_bytes = sum(kept) / (len(kept) or 1)
        self.least_gain = max(mean_bytes / 64, 1)
        """The fewest bytes that a move must free to be worth making."""
        self._repeated: set[Operation] = set()
        self._drops = {life: self._ways_to_drop(life) for life in lives.all if life.is_kept}

    def __iter__(self) -> Iterator[Move]:
        """Yields a move that changes nothing, and then moves for as long as any lowers the peak."""
        yield Move(0, self.lives.peak)
        while True:
            position = self.lives.fullest
            drops = (
                (way.seconds / gain, way, gain)
                for way, gain in self._drops_at(position)
                if gain >= self.least_gain
            )
            drop_price, drop, gain = min(drops, key=itemgetter(0), default=(math.inf, None, 0))
            tilings = ((self._price(region, position), region) for region in self.regions)
            tile_price, region = min(tilings, key=itemgetter(0), default=(math.inf, None))
            if drop and drop_price < tile_price:
                yield from self._drop_in_each_layer(drop, gain)
            elif region and tile_price < math.inf:
                yield self._tile(region)
            else:
                return

    # Recomputation

    def _drops_at(self, position: int) -> Iterator[tuple[_Drop, float]]:
        """Yields each way to drop a value, with the bytes that it frees at `position`."""
        for life, ways in self._drops.items():
            assert life.needed is not None
            # Each other microbatch in flight holds a copy. This one's is freed only while idle.
            is_idle = life.last_use < position < life.needed[0]
            copies = (self.lives.in_flight - 1) * life.repeats
            copies += is_idle and self.lives.copies_at(life, position)
            if copies:
                yield from ((way, copies * (life.bytes - way.added_bytes)) for way in ways)

    def _drop_in_each_layer(self, way: _Drop, gain: float) -> Iterator[Move]:
        """Makes a drop that frees `gain` bytes, and yields a move for each layer that it is for."""
        before = self.lives.peak
        self._drop(way)
        after = self.lives.peak
        repeats = way.chain[0].repeats
        for repeat in range(repeats):
            peak = max(before - gain * (repeat + 1) / repeats, after)
            yield Move(
                way.seconds / repeats,
                peak if repeats > 1 else after,
                way.chain,
                offloads=way.offloads,
                repeat=repeat,
            )

    def _ways_to_drop(self, life: Life) -> list[_Drop]:
        """Returns the ways to make a value again: by its op alone, or all the way from kept values.

        The first suits a widening cast, whose smaller operand is then kept instead. A third way is
        over the host, at the price of both copies, since the link may have no time to spare.
        """
        can_repeat = self.may_repeat and is_repeatable(life.value.op)
        ways = [self._way(life, limit) for limit in (1, MAX_CHAIN) if can_repeat]
        if self.may_offload and can_offload(life.value):
            seconds = 2 * (self.cluster.host_seconds(life.bytes) + self.cluster.launch)
            ways.append(_Drop([life], seconds * life.repeats, 0, offloads=True))
        return ways

    def _way(self, first: Life, limit: int) -> _Drop:
        """Returns how to make `first` again from about `limit` values at most.

        Gathers are extra.
        """
        chain = [first]
        added: dict[Life, None] = {}  # an ordered set
        for life in chain:  # which grows meanwhile
            for operand in self.lives.operands_of(life.value.op):
                if operand.needed is not None or operand in chain:
                    continue
                op = operand.value.op
                if is_gather(op) or (len(chain) < limit and is_repeatable(op)):
                    chain.append(operand)
                else:
                    added[operand] = None
        ops = dict.fromkeys(life.value.op for life in chain)
        count = self.lives.repetition.count
        seconds = sum(self._seconds(op) * count(op) for op in ops if op not in self._repeated)
        return _Drop(chain, seconds, sum(life.bytes for life in added))

    def _seconds(self, op: Operation) -> float:
        """Returns what running an op a second time adds."""
        if isinstance(op, AtenOp):
            return op_seconds(op, self.cluster)
        # The backward pass gathers a weight anyway.
        is_shared = is_gather(op) and not self.lives.operands_of(op)
        if isinstance(op, ReshardOp) and not is_shared:
            return transfer_seconds(op, self.cluster)
        return 0

    def _drop(self, way: _Drop) -> None:
        """Makes the drop in `lives`, and prices again the other drops that it affects."""
        if way.offloads:
            self.lives.offload(way.chain[0])
            del self._drops[way.chain[0]]
            return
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
            if any(link.value.op in ops for other in ways for link in other.chain)
        ]
        newly_kept.sort(key=lambda life: life.born)
        for life in (*stale, *newly_kept):
            self._drops[life] = self._ways_to_drop(life)

    # Tiles

    def _wide(self, region: WideRegion) -> list[Life]:
        """Returns the lives of the region's values that tiles make smaller."""
        life_of = self.lives.of
        return list(dict.fromkeys(life_of[value] for value in region.wide if value in life_of))

    def _next_count(self, region: WideRegion) -> int:
        """Returns the number of tiles that the region's next move gives it.

        At first a tile is as large as the largest tensor that its loop holds anyway. Each later
        move halves it.
        """
        count = 2 * self.counts[region]
        if count == 2:
            others = (x for op in region.cuts for x in tensors_of(op) if x not in region.wide)
            largest_other = max(1, *(tensor_of(x).max_bytes for x in others))
            ratio = tensor_of(region.first).max_bytes / largest_other
            count = max(1 << round(math.log2(max(ratio, 1))), 2)
        return min(count, region.most_tiles, MOST_TILES)

    def _price(self, region: WideRegion, position: int) -> float:
        """Returns the seconds for each byte that more tiles free at `position`.

        That is infinite if they would free too little. A first tiling that repeats nothing is free,
        and so goes before all else.
        """
        old = self.counts[region]
        wide = self._wide(region)
        others = self.lives.in_flight - 1
        live = sum(
            life.bytes
            * (self.lives.copies_at(life, position) + others * life.is_kept * life.repeats)
            for life in wide
        )
        if not live:
            return math.inf
        new = self._next_count(region)
        if new <= old:
            return math.inf
        gain = live * (1 - old / new)
        if gain < max(self.least_gain, self.lives.peak / 200):
            return math.inf
        if old == 1 and not self.regions[region]:
            return 0
        repeated = 0
        if old == 1:
            repeated = sum(self._way(life, MAX_CHAIN).seconds for life in wide if life.is_kept)
        return (repeated + self._overhead(region, new - old)) / gain

    def _overhead(self, region: WideRegion, tiles: int) -> float:
        """Returns the seconds that this many more tiles add.

        Each tile launches the kernels again, reads the weights, and adds to their gradients.
        """
        traffic = 2 * region.border_bytes(with_rows=False) / self.cluster.memory_bandwidth
        layers = self.lives.repetition.count(region.first.owner)
        return layers * tiles * (len(region.cuts) * self.cluster.launch + traffic)

    def _tile(self, region: WideRegion) -> Move:
        """Gives a region its next number of tiles in `lives`, and returns that move."""
        old = self.counts[region]
        new = self._next_count(region)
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
