"""Attention on packed rows. Its masks become comparisons, which the host fills in for each batch.

The rows of a part are in depth-first order: each example follows the one that it shares the longest
prefix with, and leaves out that prefix. The examples that share a first row are a *tree*. A query
then sees the keys of its own tree that come before it, unless its example has branched off by then.
"""

from collections.abc import Hashable, Sequence

from xdsl.ir import SSAValue

from shardir.dialects.aten.attention_masks import Band, Comparison, Masks
from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import tensor_of, tensor_type
from shardir.dialects.sizes import Size
from shardir.passes.skipping.attentions import POSITIONS, Attention
from shardir.passes.skipping.frames import viewed
from shardir.passes.skipping.plan_builder import PlanBuilder
from shardir.passes.skipping.sites import Site, Space


class PackedAttentions:
    """Emits a step's attention ops.

    Those with equal masks get the same values, so that the backend works out their kernels' offsets
    once a step.
    """

    def __init__(self, plan: PlanBuilder) -> None:
        self._plan = plan
        self._masks: dict[Hashable, Masks] = {}

    def emit(
        self, b: AtenBuilder, attention: Attention, site: Site, operands: list[SSAValue]
    ) -> list[SSAValue]:
        """Emits an op on packed `operands`, in which each part is one row of its batch."""
        op = attention.op
        parts = self._plan.parts.count
        masks = self._masks_of(b, attention, site)
        types = []
        for index, result in enumerate(op.results, len(op.operands)):
            (_, heads, _, *features), dtype, _ = tensor_of(result)
            space = site.keys if attention.is_by_key(index) else site.space
            types.append(tensor_type((parts, heads, self._plan.count(space), *features), dtype))
        operands = [*(_by_part(b, operand, parts) for operand in operands), *masks.operands]
        name = op.name.removeprefix("aten.")
        results = b.op(name, operands, types, **masks.in_args(op.args), isolate=True)
        return [_end_to_end(b, result) for result in results]

    def _masks_of(self, b: AtenBuilder, attention: Attention, site: Site) -> Masks:
        hiding = attention.hiding
        key = site.space, site.keys, attention.pattern, hiding.band, *hiding.comparisons
        if key not in self._masks:
            self._masks[key] = _PackedMasks(b, attention, site, self._plan).masks()
        return self._masks[key]


class _PackedMasks:
    """Builds the masks of one op from results of the plan."""

    def __init__(self, b: AtenBuilder, attention: Attention, site: Site, plan: PlanBuilder) -> None:
        self._b = b
        self._attention = attention
        self._queries = site.space
        self._keys = site.keys
        self._plan = plan
        self._host = plan.host

    def masks(self) -> Masks:
        hiding = self._attention.hiding
        compared = self._trees()
        for relation, by_query, by_key in hiding.comparisons:
            tables = self._host.table(by_query), self._host.table(by_key)
            compared.append(self._compared(relation, *self._values(*tables)))
        lowest, highest = hiding.band
        if lowest is not None:
            compared.append(self._with_position("ge", lowest))
        if highest not in (None, 0):
            compared.append(self._with_position("le", highest))
        band = Band(highest=0) if self._attention.pattern.is_causal else Band()
        return Masks(band, comparisons=compared)

    def _trees(self) -> list[Comparison[SSAValue]]:
        """Returns the comparisons that keep examples apart, and hide padding and fillers from them."""
        visible = self._host.visible_keys(self._attention.pattern)
        types = [(self._shape(space), "i64") for space in (self._queries, self._keys)]
        sources = [self._plan.packed(space)[0] for space in (self._queries, self._keys)]
        if not self._queries.is_shared:
            length = self._attention.queries.length
            is_self = self._attention.pattern.is_self
            trees = self._host.emit(
                "trees", [*sources, visible], types, query_length=length, is_self=is_self
            )
            return [self._compared("eq", *trees)]
        operands = [sources[0], self._plan.part, *self._plan.prefixes, visible]
        found = self._host.emit("branches", operands, types * 2)
        return [self._compared("eq", *found[:2]), self._compared("ge", *found[2:])]

    def _with_position(self, relation: str, offset: Size) -> Comparison[SSAValue]:
        """Returns a bound of the band, in the positions that the rows have in their examples."""
        length = self._attention.keys.length
        types = [(self._host.grid(length), "i64")]
        (positions,) = self._host.emit("grid", [], types, by_example=False, start=0, size=length)
        found = self._compared(relation, *self._values(positions, positions))
        return found._replace(by_query=self._b.aten("add", found.by_query, other=offset))

    def _values(self, by_query: SSAValue, by_key: SSAValue) -> list[SSAValue]:
        """Returns the entries of two tables for the slots of the queries and of the keys."""
        found = []
        for table, space in ((by_query, self._queries), (by_key, self._keys)):
            operands = [table, self._plan.packed(space)[0]]
            types = [(self._shape(space), "i64")]
            found += self._host.emit(
                "values",
                operands,
                types,
                length=space.length,
                is_self=self._attention.pattern.is_self,
            )
        return found

    def _compared(self, relation: str, *results: SSAValue) -> Comparison[SSAValue]:
        by_query, by_key = map(self._plan.argument, results, (self._queries, self._keys))
        parts, queries = self._shape(self._queries)
        _, keys = self._shape(self._keys)
        return Comparison(
            relation,
            viewed(self._b, by_query, (parts, 1, queries, 1)),
            viewed(self._b, by_key, (parts, 1, 1, keys)),
        )

    def _shape(self, space: Space) -> Shape:
        return self._plan.parts.count, self._plan.count(space)


def _by_part(b: AtenBuilder, value: SSAValue, parts: int) -> SSAValue:
    """Emits `[1, heads, parts * slots, ...]` as `[parts, heads, slots, ...]`."""
    _, heads, rows, *features = tensor_of(value).shape
    if parts == 1:
        return value
    return _swapped(b, viewed(b, value, (heads, parts, rows // parts, *features)))


def _end_to_end(b: AtenBuilder, value: SSAValue) -> SSAValue:
    """Undoes `_by_part`."""
    shape: Sequence[Size] = tensor_of(value).shape
    parts, heads, slots = shape[: POSITIONS + 1]
    if parts == 1:
        return value
    return viewed(b, _swapped(b, value), (1, heads, parts * slots, *shape[POSITIONS + 1 :]))


def _swapped(b: AtenBuilder, value: SSAValue) -> SSAValue:
    first, second, *rest = tensor_of(value).shape
    dims = [1, 0, *range(2, len(rest) + 2)]
    return b.aten("permute", value, shape=(second, first, *rest), dims=dims)
