"""Finding regions: the wide values that a product begins, with all the ops that make or read them.

Symbols count at their upper bounds, where memory is tight. At a short example, logits may be no wider than a weight.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, OpResult, SSAValue

from shardir.dialects.dist.origin import origin_of
from shardir.dialects.dist.tiles import Rows
from shardir.dialects.dist.types import layout_of, tensor_of
from shardir.dialects.sizes import upper_bound
from shardir.passes.cost.compute import is_product
from shardir.passes.pipelining.cuts import ancestors
from shardir.passes.sharding.views import is_view
from shardir.passes.tiling.lengths import most_tiles, most_tiles_within_limit
from shardir.passes.tiling.rows import Cut, cuts_of, neighbours, stretches_of, tensors_of

NARROWING = 4
"""A value that is this many times smaller than the region's first is narrow, as the statistics of a row are."""


@dataclass(eq=False)
class Region:
    first: OpResult
    """The result of the product that the search began at."""
    cuts: dict[Operation, Cut] = field(default_factory=dict)
    wide: dict[SSAValue, Rows] = field(default_factory=dict)
    """The values that exist one tile at a time. Only the region's ops make and read them."""

    @property
    def rows(self) -> Rows:
        return self.wide[self.first]

    @property
    def most_tiles(self) -> int:
        """Under a memory limit."""
        return most_tiles_within_limit(self.rows, layout_of(self.first))

    @property
    def modules(self) -> set[str]:
        """Those of its products."""
        return {origin_of(op).module for op in self.cuts if is_product(op)}

    @property
    def name(self) -> str:
        """The innermost module that has all its products."""
        shared = set.intersection(*(set(ancestors(module)) for module in self.modules))
        return max(shared, key=len, default="")

    @property
    def wide_bytes(self) -> int:
        return sum(tensor_of(value).max_bytes for value in self.wide if not is_view(value.owner))

    def border_bytes(self, *, with_rows: bool) -> int:
        """Of the other tensors of its ops: those that have the rows, or else the weights and their gradients."""
        pairs = (pair for op, cut in self.cuts.items() for pair in zip(tensors_of(op), cut, strict=True))
        values = {value for value, rows in pairs if value not in self.wide and bool(rows) == with_rows}
        return sum(tensor_of(value).max_bytes for value in values)


def find_regions(ops: Sequence[Operation], weights: Container[SSAValue]) -> list[Region]:
    """Regions among `ops` that share no op, the widest first. No value in `weights` is cut."""
    free, regions = set(ops), list[Region]()
    for op in sorted((op for op in ops if _widens(op, weights)), key=lambda op: -_elements(op.results[0])):
        if op not in free:
            continue
        first = op.results[0]
        stretches = (rows for index, dim in enumerate(layout_of(first).dims) for rows in stretches_of(dim, index))
        found = [region for rows in stretches for region in _Search(first, free, weights).along(rows)]
        if worthwhile := [region for region in found if region.wide_bytes > region.border_bytes(with_rows=True) / 2]:
            regions.append(max(worthwhile, key=lambda region: most_tiles(region.rows)))
            free -= regions[-1].cuts.keys()
    return regions


def _widens(op: Operation, weights: Container[SSAValue]) -> bool:
    """Whether it is a product whose result is larger than each of its activations, and keeps rows of theirs."""
    if not is_product(op) or op.results[0] in weights:
        return False
    return all(_elements(value) < _elements(op.results[0]) for value in op.operands if value not in weights)


def _elements(value: SSAValue) -> int:
    return upper_bound(layout_of(value).first_shard)


class _Search:
    def __init__(self, first: OpResult, free: Container[Operation], weights: Container[SSAValue]) -> None:
        self.first, self.free, self.weights = first, free, weights
        self.tried: set[Rows] = set()

    def along(self, rows: Rows) -> Iterator[Region]:
        """The region for these rows of the first value. Where an op can tile only parts of them, those of the parts."""
        if rows in self.tried:
            return
        self.tried.add(rows)
        region, pending = Region(self.first, wide={self.first: rows}), list[SSAValue]([self.first])
        while pending:
            value = pending.pop()
            own = region.wide[value]
            for op, position in neighbours(value):
                cuts = self._cuts(op, position, own)
                if len(cuts) == 1 and cuts[0][position] == own and region.cuts.get(op, cuts[0]) == cuts[0]:
                    pending += self._add(region, op, cuts[0])
                    continue
                for part in filter(None, (cut[position] for cut in cuts)):
                    yield from self.along(part._replace(dim=rows.dim, outer=rows.outer * (part.outer // own.outer)))
                return
        yield region

    def _cuts(self, op: Operation, position: int, rows: Rows) -> list[Cut]:
        cuts = cuts_of(op, position, rows) if op in self.free else []
        return [cut for cut in cuts if not (is_product(op) and self._cuts_weight(op, cut))]

    def _cuts_weight(self, op: Operation, cut: Cut) -> bool:
        return any(rows and value in self.weights for value, rows in zip(tensors_of(op), cut, strict=True))

    def _add(self, region: Region, op: Operation, cut: Cut) -> list[SSAValue]:
        """Returns the wide values that are new."""
        if op in region.cuts:
            return []
        region.cuts[op] = cut
        with_rows = {value: rows for value, rows in zip(tensors_of(op), cut, strict=True) if rows}
        least = max(map(_elements, with_rows)) if is_product(op) else _elements(self.first) // NARROWING + 1
        new = {
            value: rows
            for value, rows in with_rows.items()
            if value not in region.wide and _elements(value) >= least and self._is_made_in_tiles(value, rows)
        }
        region.wide |= new
        return list(new)

    def _is_made_in_tiles(self, value: SSAValue, rows: Rows) -> bool:
        """Any other value exists whole anyway, as an input or a dropout mask does, and tiles read their parts of it."""
        return isinstance(value, OpResult) and bool(self._cuts(value.op, len(value.op.operands) + value.index, rows))
