"""Finds the regions that can run in tiles.

A region begins at a product whose result is wider than its input, as a head's logits are. It has
the wide values that follow from that result, and all ops that make or read them.

Symbols count at their upper bounds, where memory is tight. At a short example, logits may be no
wider than a weight.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, OpResult, SSAValue

from shardir.dialects.dist.origin import enclosing_modules, origin_of
from shardir.dialects.dist.tiles import Rows
from shardir.dialects.dist.types import layout_of, tensor_of
from shardir.dialects.sizes import upper_bound
from shardir.passes.cost.compute import is_product
from shardir.passes.sharding.views import is_view
from shardir.passes.tiling.lengths import most_tiles, most_tiles_within_limit
from shardir.passes.tiling.rows import (
    Cut,
    cuts_of,
    neighbours,
    position_of_result,
    rows_by_tensor,
    stretches_of,
    tensors_of,
)

NARROWING = 4
"""A value this many times smaller than a region's first is narrow, as a row's statistics are."""


@dataclass(eq=False)
class WideRegion:
    """Ops that can run on a few rows at a time, and the wide values between them."""

    first: OpResult
    """The result of the product that the search began at."""
    cuts: dict[Operation, Cut] = field(default_factory=dict)
    """The region's ops, each with where its tensors have the rows."""
    wide: dict[SSAValue, Rows] = field(default_factory=dict)
    """The values that exist one tile at a time. Only the region's ops make and read them."""

    @property
    def rows(self) -> Rows:
        """Where the first value has the rows."""
        return self.wide[self.first]

    @property
    def most_tiles(self) -> int:
        """The most tiles that a memory limit can count on."""
        return most_tiles_within_limit(self.rows, layout_of(self.first))

    @property
    def modules(self) -> set[str]:
        """The modules of the model that the region's products belong to."""
        return {origin_of(op).module for op in self.cuts if is_product(op)}

    @property
    def name(self) -> str:
        """The innermost module that has all its products."""
        shared = set.intersection(*(set(enclosing_modules(module)) for module in self.modules))
        return max(shared, key=len, default="")

    @property
    def wide_bytes(self) -> int:
        """The bytes that the wide values take without tiles. Views take none."""
        return sum(tensor_of(value).max_bytes for value in self.wide if not is_view(value.owner))

    def border_bytes(self, *, with_rows: bool) -> int:
        """Returns the bytes of the tensors that enter and leave the region.

        It counts either those that have the rows, or the others: the weights and their gradients.
        """
        border = {
            value
            for op, cut in self.cuts.items()
            for value, rows in zip(tensors_of(op), cut, strict=True)
            if value not in self.wide and bool(rows) == with_rows
        }
        return sum(tensor_of(value).max_bytes for value in border)


def find_regions(ops: Sequence[Operation], weights: Container[SSAValue]) -> list[WideRegion]:
    """Returns regions among `ops` that share no op, the widest first. No `weights` are cut."""
    products = [op for op in ops if _widens(op, weights)]
    products.sort(key=lambda op: -_elements(op.results[0]))
    free = set(ops)
    regions: list[WideRegion] = []
    for op in products:
        if op in free and (region := _best_region(op.results[0], free, weights)):
            regions.append(region)
            free -= region.cuts.keys()
    return regions


def _best_region(
    first: OpResult, free: Container[Operation], weights: Container[SSAValue]
) -> WideRegion | None:
    """Tries all dims of `first` as the rows, and returns the region that allows the most tiles."""
    found: list[WideRegion] = []
    for index, dim in enumerate(layout_of(first).dims):
        for rows in stretches_of(dim, index):
            found += _RegionSearch(first, free, weights).along(rows)
    worthwhile = filter(_saves_memory, found)
    return max(worthwhile, key=lambda region: most_tiles(region.rows), default=None)


def _saves_memory(region: WideRegion) -> bool:
    """Returns whether the wide values are large beside the activations that stay whole anyway."""
    return region.wide_bytes > region.border_bytes(with_rows=True) / 2


def _widens(op: Operation, weights: Container[SSAValue]) -> bool:
    """Returns whether `op` is a product whose result is larger than each activation it reads."""
    if not is_product(op) or op.results[0] in weights:
        return False
    activations = (value for value in op.operands if value not in weights)
    return all(_elements(value) < _elements(op.results[0]) for value in activations)


def _elements(value: SSAValue) -> int:
    return upper_bound(layout_of(value).first_shard)


class _RegionSearch:
    """Grows a region from the value `first`, over the `free` ops: those that no region has yet."""

    def __init__(
        self, first: OpResult, free: Container[Operation], weights: Container[SSAValue]
    ) -> None:
        self.first = first
        self.free = free
        self.weights = weights
        self.tried: set[Rows] = set()

    def along(self, rows: Rows) -> Iterator[WideRegion]:
        """Yields the region for these rows of the first value, if there is one.

        If some op can tile only parts of the rows, the search begins again with each part.
        """
        if rows in self.tried:
            return
        self.tried.add(rows)
        region = WideRegion(self.first, wide={self.first: rows})
        pending: list[SSAValue] = [self.first]
        while pending:
            value = pending.pop()
            own = region.wide[value]
            for op, position in neighbours(value):
                cuts = self._cuts(op, position, own)
                tiles_all_rows = len(cuts) == 1 and cuts[0][position] == own
                if tiles_all_rows and region.cuts.get(op, cuts[0]) == cuts[0]:
                    pending += self._add(region, op, cuts[0])
                    continue
                for part in filter(None, (cut[position] for cut in cuts)):
                    outer_in_first = rows.outer * (part.outer // own.outer)
                    yield from self.along(part._replace(dim=rows.dim, outer=outer_in_first))
                return
        yield region

    def _cuts(self, op: Operation, position: int, rows: Rows) -> list[Cut]:
        cuts = cuts_of(op, position, rows) if op in self.free else []
        return [cut for cut in cuts if not (is_product(op) and self._cuts_weight(op, cut))]

    def _cuts_weight(self, op: Operation, cut: Cut) -> bool:
        return any(value in self.weights for value in rows_by_tensor(op, cut))

    def _add(self, region: WideRegion, op: Operation, cut: Cut) -> list[SSAValue]:
        """Adds an op to the region, and returns the wide values that are new with it."""
        if op in region.cuts:
            return []
        region.cuts[op] = cut
        with_rows = rows_by_tensor(op, cut)
        if is_product(op):  # a region ends at the narrow side of a product
            least = max(map(_elements, with_rows))
        else:
            least = _elements(self.first) // NARROWING + 1
        new = {
            value: rows
            for value, rows in with_rows.items()
            if value not in region.wide
            and _elements(value) >= least
            and self._is_made_in_tiles(value, rows)
        }
        region.wide |= new
        return list(new)

    def _is_made_in_tiles(self, value: SSAValue, rows: Rows) -> bool:
        """Returns whether the op that makes `value` can be tiled too.

        Any other value exists whole anyway, as an input or a dropout mask does, and tiles read
        their parts of it.
        """
        if not isinstance(value, OpResult):
            return False
        return bool(self._cuts(value.op, position_of_result(value), rows))
