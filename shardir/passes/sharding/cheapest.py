"""The way to run one op that sends the fewest bytes, when all that happens to its operands and results is known.

`choice.choose` must guess, since it decides an op before its users. Here the cost is exact, so it is a search.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from xdsl.ir import SSAValue

from shardir.caches import shape_cache
from shardir.dialects.annotations import SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis
from shardir.dialects.dist.types import ITEM_SIZES, Tensor, tensor_of
from shardir.dialects.rules.assignment import Assignment, assignment_of, splits_in
from shardir.dialects.rules.rule import Rule
from shardir.passes.resharding import plan, traffic
from shardir.passes.sharding.choice import OperandInfo, choose

_AXES_AT_ONCE = 3
"""The search is exhaustive in this many axes. On a mesh with more, it places them group by group."""

_Pick = tuple[tuple[Dim, ...], frozenset[Axis]]


class _Source(NamedTuple):
    """An operand, with the layouts that it can be resharded from."""

    value: int
    """Equal for operands that are one value, which then share their copies."""
    item_size: int
    copies: frozenset[Layout]
    """Its own layout, and those that other ops pay for."""


class _Target(NamedTuple):
    item_size: int
    layout: Layout | None
    """The layout that a result must end in. None admits any that is not partial."""


@shape_cache
def cheapest_assignment(rule: Rule, operands: tuple[Tensor, ...], results: tuple[Tensor, ...]) -> Assignment:
    """How to run an op on its own: reshard `operands` to the assignment's, run it, and reshard what it gives.

    Every operand has a layout. A result has the one that it must end in, or None if any will do that is not partial.
    The op runs as its operands lie unless another way sends fewer bytes.
    """
    layouts = [tensor.layout for tensor in operands if tensor.layout]
    wanted = tuple(tensor.layout for tensor in results)
    mesh = next(layout.mesh for layout in (*layouts, *wanted) if layout)
    start = choose(rule, mesh, tuple(OperandInfo(layout, layout.with_partial(())) for layout in layouts), wanted, False)
    sources = (_Source(i, ITEM_SIZES[operands[i].dtype], frozenset([layout])) for i, layout in enumerate(layouts))
    return _improve(start, tuple(sources), tuple(_Target(ITEM_SIZES[t.dtype], t.layout) for t in results), False)


def improve_op(
    op: AtenOp, start: Assignment, copies: Sequence[frozenset[Layout]], targets: Sequence[Layout | None], in_model: bool
) -> Assignment:
    """The same for an op in a program, which runs as `start` says unless another way sends fewer bytes.

    `copies` are the layouts in which each operand is there at no cost to this op. A model's plan weighs more than
    bytes, so `in_model` the batch stays split as it is, and no collective is added.
    """
    if op.is_random or SITE.is_on(op):  # its random values depend on its layout, and another op may repeat them
        return start
    tensors = op.tensors
    sources = [_Source(tensors.index(v), _item_size(v), own) for v, own in zip(tensors, copies, strict=True)]
    ends = [_Target(_item_size(v), layout) for v, layout in zip(op.results, targets, strict=True)]
    return _improve(start, tuple(sources), tuple(ends), in_model)


def expansion_sends_less(direct: Assignment, operands: Sequence[OperandInfo], target: Layout | None) -> bool:
    """Whether an op such as softmax sends less as its expansion, which leaves the operand split as it is.

    The estimate is that the expansion all-reduces two statistics for each row. An op with several operands is always
    expanded.
    """
    if len(operands) > 1:
        return True
    rule, (source, reduced, *_), result = direct.rule, operands[0], direct.results[0]
    rows = [dim for dim, factors in zip(reduced.dims, rule.operands[0], strict=True) if rule.whole.isdisjoint(factors)]
    per_row = Layout.of(source.mesh, rows)
    statistic = per_row.with_partial(axis for axis in reduced.split_axes if axis not in per_row.split_axes)
    expanded = traffic(source, reduced) + 2 * traffic(statistic, per_row)
    if target and target.shape in (reduced.shape, per_row.shape):
        expanded += traffic(reduced if target.shape == reduced.shape else per_row, target)
    return expanded < traffic(source, direct.operands[0]) + traffic(result, target or result.with_partial(()))


def _item_size(value: SSAValue) -> int:
    return ITEM_SIZES[tensor_of(value).dtype]


@shape_cache
def _improve(
    start: Assignment, sources: tuple[_Source, ...], targets: tuple[_Target, ...], in_model: bool
) -> Assignment:
    search = _Search(start.rule, sources, targets, in_model)
    axes = search.movable_axes(start)
    for first in range(0, len(axes), _AXES_AT_ONCE):
        start = search.place(start, axes[first : first + _AXES_AT_ONCE])
    return start


class _Search:
    def __init__(self, rule: Rule, sources: Sequence[_Source], targets: Sequence[_Target], in_model: bool) -> None:
        self.rule, self.sources, self.targets, self.in_model = rule, sources, targets, in_model
        self.given = [
            *((rule.operands[i], x) for i, source in enumerate(sources) for x in sorted(source.copies, key=repr)),
            *((rule.results[i], target.layout) for i, target in enumerate(targets) if target.layout),
        ]
        """Each known layout, with the factors of its tensor."""

    def movable_axes(self, start: Assignment) -> Axes:
        fixed = {axis for axis, _ in start.at}
        fixed |= {axis for axis in start.mesh.axes if axis.is_microbatch or (self.in_model and axis.splits_batch)}
        axes = [axis for axis in start.mesh.axes if axis.size > 1 and axis not in fixed]
        if not self.in_model and all(target.layout for target in self.targets):
            return tuple(axes)
        # An axis that no tensor uses can shrink what moves. But that takes one more collective, now or later.
        used = {axis for _, layout in self.given for axis in (*layout.split_axes, *layout.partial)}
        return tuple(axis for axis in axes if axis in used)

    def place(self, start: Assignment, axes: Axes) -> Assignment:
        """The cheapest assignment that differs from `start` only in `axes`. `start` wins a tie."""
        bound = self._bytes(start)
        cheaper = [way for way in self._ways(start, axes) if self._bytes(way) < bound] if bound else []
        if self.in_model:
            cheaper = [way for way in cheaper if self._collectives(way) <= self._collectives(start)]
        cheaper.sort(key=lambda way: (self._bytes(way), self._collectives(way), _elements(way)))
        # The verifier must be able to read the assignment back from the types.
        return next((way for way in cheaper if assignment_of(way.rule, way.operands, way.results)), start)

    def _reshards(self, way: Assignment) -> Iterator[tuple[Layout, Layout, int]]:
        copies = {source.value: sorted(source.copies, key=repr) for source in self.sources}
        for source, needed in zip(self.sources, way.operands, strict=True):
            yield min(copies[source.value], key=lambda copy: traffic(copy, needed)), needed, source.item_size
            copies[source.value].append(needed)
        for target, given in zip(self.targets, way.results, strict=True):
            yield given, target.layout or given.with_partial(()), target.item_size

    def _bytes(self, way: Assignment) -> int:
        return sum(traffic(before, after) * size for before, after, size in self._reshards(way))

    def _collectives(self, way: Assignment) -> int:
        return sum(bool(step.axes) for before, after, _ in self._reshards(way) for step in plan(before, after))

    def _ways(self, start: Assignment, axes: Axes) -> Iterator[Assignment]:
        """`start` with each of `axes` left out, splitting a factor, or passing through as a partial sum."""
        options = [self._splits(factor, dim, axes) for factor, dim in enumerate(start.splits)]
        kept = [item for item in start.carried if item[0] not in axes]
        pending = {axis for _, layout in self.given for axis in layout.partial}
        for splits, free in _disjoint(options, frozenset(axes)):
            choices = [[None, *((axis, group) for group in self.rule.linear)] for axis in sorted(free & pending)]
            for carried in itertools.product(*choices):
                yield replace(start, splits=splits, carried=tuple(sorted([*kept, *filter(None, carried)])))

    def _splits(self, factor: int, current: Dim, axes: Axes) -> list[Dim]:
        """How some of `axes` may cut a factor: as a known layout does, and nested in that in any order."""
        if factor in self.rule.whole:
            return [current]
        kept = algebra.without(current, frozenset(axes))
        known = [current, *(splits_in(self.rule, *tensor).get(factor, kept) for tensor in self.given)]
        subsets = [frozenset(subset) for n in range(len(axes) + 1) for subset in itertools.combinations(axes, n)]
        coarser = dict.fromkeys(algebra.without(dim, subset) for dim in known for subset in subsets)
        found = [dim for dim in coarser if _adds_only(kept, dim, axes)]
        for dim in found:  # which grows meanwhile
            finer = (x for a in axes if a not in algebra.axes_of(dim) for x in algebra.subdivisions(dim, (a,)))
            found += [x for x in dict.fromkeys(finer) if x not in found and _adds_only(kept, x, axes)]
        return found


def _adds_only(kept: Dim, dim: Dim, axes: Axes) -> bool:
    return algebra.without(dim, frozenset(axes)) == kept and algebra.contains(kept, dim)


def _disjoint(options: Sequence[list[Dim]], free: frozenset[Axis]) -> list[_Pick]:
    """Each way to pick one option a factor so that none of the `free` axes occurs twice, with those left over."""
    picks: list[_Pick] = [((), free)]
    for dims in options:
        uses = [(dim, free.intersection(algebra.axes_of(dim))) for dim in dims]
        picks = [((*picked, dim), left - used) for picked, left in picks for dim, used in uses if used <= left]
    return picks


def _elements(way: Assignment) -> int:
    """A measure of one rank's work."""
    return sum(layout.largest_shard for layout in (*way.operands, *way.results))
