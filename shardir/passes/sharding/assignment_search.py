"""The exhaustive search behind `cheapest.py`, over the places that each axis can take in one op."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis
from shardir.dialects.rules.assignment import Assignment, assignment_of, splits_in
from shardir.dialects.rules.rule import Factors, Rule
from shardir.passes.resharding import plan, traffic
from shardir.support.caches import shape_cache

_AXES_AT_ONCE = 3
"""The search is exhaustive in this many axes. With more, it places them group by group."""

_Pick = tuple[tuple[Dim, ...], frozenset[Axis]]
"""A split for each factor, and the axes that none of them uses."""


class OperandCopies(NamedTuple):
    """An operand, with the layouts that it can be resharded from."""

    value: int
    """Equal for operands that are one value, which then share their copies."""
    item_size: int
    layouts: frozenset[Layout]
    """Its own layout, and those that other ops pay for."""


class ResultGoal(NamedTuple):
    """A result, with the layout that it must end in. None admits any that is not partial."""

    item_size: int
    layout: Layout | None


@shape_cache
def improve(
    start: Assignment,
    operands: tuple[OperandCopies, ...],
    goals: tuple[ResultGoal, ...],
    in_model: bool,
) -> Assignment:
    """Returns the assignment that sends the fewest bytes. `start` wins a tie."""
    search = _AssignmentSearch(start.rule, operands, goals, in_model)
    axes = search.movable_axes(start)
    for first in range(0, len(axes), _AXES_AT_ONCE):
        start = search.place(start, axes[first : first + _AXES_AT_ONCE])
    return start


@shape_cache
def other_ways(start: Assignment, near: tuple[frozenset[Layout], ...]) -> tuple[Assignment, ...]:
    """Returns the other ways to run an op, with the axes that the layouts `near` its tensors use.

    `near` has some layouts for each operand, and then for each result.
    """
    rule = start.rule
    search = _AssignmentSearch(rule, (), (ResultGoal(0, None),), in_model=False)
    tensors = zip((*rule.operands, *rule.results), near, strict=True)
    search.known = [(factors, each) for factors, own in tensors for each in sorted(own, key=repr)]
    ways = dict.fromkeys(search.ways(start, search.movable_axes(start)[:_AXES_AT_ONCE]))
    return tuple(
        way for way in ways if way != start and assignment_of(rule, way.operands, way.results)
    )


class _AssignmentSearch:
    """Lists the ways to run one op, and costs the reshards around each."""

    def __init__(
        self,
        rule: Rule,
        operands: Sequence[OperandCopies],
        goals: Sequence[ResultGoal],
        in_model: bool,
    ) -> None:
        self.rule = rule
        self.operands = operands
        self.goals = goals
        self.in_model = in_model
        self.known: list[tuple[Factors, Layout]] = []
        """Each layout that an operand has or a result needs, with the factors of its tensor."""
        for factors, operand in zip(rule.operands, operands, strict=False):
            self.known += [(factors, layout) for layout in sorted(operand.layouts, key=repr)]
        for factors, goal in zip(rule.results, goals, strict=False):
            if goal.layout:
                self.known.append((factors, goal.layout))

    def movable_axes(self, start: Assignment) -> Axes:
        """Returns the axes that the search may put elsewhere."""
        axes = [
            axis for axis in start.mesh.axes if axis.size > 1 and not self._is_fixed(axis, start)
        ]
        if not self.in_model and all(goal.layout for goal in self.goals):
            return tuple(axes)
        # An axis that no tensor uses can shrink what moves. But that takes one more collective,
        # now or later.
        used = {axis for _, layout in self.known for axis in (*layout.split_axes, *layout.partial)}
        return tuple(axis for axis in axes if axis in used)

    def place(self, start: Assignment, axes: Axes) -> Assignment:
        """Returns the cheapest assignment that differs from `start` only in `axes`."""
        bound = self._bytes(start)
        if not bound:
            return start
        cheaper = [way for way in self.ways(start, axes) if self._bytes(way) < bound]
        if self.in_model:
            cheaper = [way for way in cheaper if self._collectives(way) <= self._collectives(start)]
        cheaper.sort(key=lambda way: (self._bytes(way), self._collectives(way), _elements(way)))
        # The verifier must be able to read the assignment back from the types.
        readable = (way for way in cheaper if assignment_of(way.rule, way.operands, way.results))
        return next(readable, start)

    def _is_fixed(self, axis: Axis, start: Assignment) -> bool:
        keeps_batch_split = self.in_model and axis.splits_batch
        return axis in dict(start.at) or axis.is_microbatch or keeps_batch_split

    def _reshards(self, way: Assignment) -> Iterator[tuple[Layout, Layout, int]]:
        """Yields each reshard that a way needs: its source, its target and its item size."""
        copies = {operand.value: sorted(operand.layouts, key=repr) for operand in self.operands}
        for operand, needed in zip(self.operands, way.operands, strict=True):
            nearest = min(copies[operand.value], key=lambda copy: traffic(copy, needed))
            yield nearest, needed, operand.item_size
            copies[operand.value].append(needed)
        for goal, given in zip(self.goals, way.results, strict=True):
            yield given, goal.layout or given.with_partial(()), goal.item_size

    def _bytes(self, way: Assignment) -> int:
        return sum(traffic(source, target) * size for source, target, size in self._reshards(way))

    def _collectives(self, way: Assignment) -> int:
        """Returns the number of collectives that communicate."""
        plans = (plan(source, target) for source, target, _ in self._reshards(way))
        return sum(1 for collectives in plans for collective in collectives if collective.axes)

    def ways(self, start: Assignment, axes: Axes) -> Iterator[Assignment]:
        """Yields `start` with each of `axes` unused, splitting a factor, or carrying a sum."""
        options = [self._splits(factor, dim, axes) for factor, dim in enumerate(start.splits)]
        still_carried = [(axis, group) for axis, group in start.carried if axis not in axes]
        pending = {axis for _, layout in self.known for axis in layout.partial}
        for splits, unused in _disjoint(options, frozenset(axes)):
            choices = [
                [None, *((axis, group) for group in self.rule.linear)]
                for axis in sorted(unused & pending)
            ]
            for picked in itertools.product(*choices):
                carried = sorted([*still_carried, *filter(None, picked)])
                yield replace(start, splits=splits, carried=tuple(carried))

    def _splits(self, factor: int, current: Dim, axes: Axes) -> list[Dim]:
        """Returns the ways in which some of `axes` may cut a factor.

        They cut it as a known layout does, and any others are nested in that, in any order.
        """
        if factor in self.rule.whole:
            return [current]
        kept = algebra.without(current, frozenset(axes))
        seen = [splits_in(self.rule, *tensor).get(factor, kept) for tensor in self.known]
        subsets = _subsets(axes)
        coarser = (algebra.without(dim, subset) for dim in (current, *seen) for subset in subsets)
        found = [dim for dim in dict.fromkeys(coarser) if _adds_only(kept, dim, axes)]
        for dim in found:  # which grows meanwhile
            finer = _with_one_more(dim, axes)
            found += [new for new in finer if new not in found and _adds_only(kept, new, axes)]
        return found


def _subsets(axes: Axes) -> list[frozenset[Axis]]:
    sizes = range(len(axes) + 1)
    return [frozenset(subset) for size in sizes for subset in itertools.combinations(axes, size)]


def _with_one_more(dim: Dim, axes: Axes) -> list[Dim]:
    """Returns each way to subdivide `dim` by one of `axes` that it does not have yet."""
    missing = (axis for axis in axes if axis not in algebra.axes_of(dim))
    finer = (new for axis in missing for new in algebra.subdivisions(dim, (axis,)))
    return list(dict.fromkeys(finer))


def _adds_only(kept: Dim, dim: Dim, axes: Axes) -> bool:
    """Returns whether `dim` is `kept`, subdivided by nothing but `axes`."""
    return algebra.without(dim, frozenset(axes)) == kept and algebra.contains(kept, dim)


def _disjoint(options: Sequence[list[Dim]], free: frozenset[Axis]) -> list[_Pick]:
    """Returns each way to pick one option for each factor in which no `free` axis occurs twice."""
    picks: list[_Pick] = [((), free)]
    for dims in options:
        with_axes = [(dim, free.intersection(algebra.axes_of(dim))) for dim in dims]
        picks = [
            ((*picked, dim), left - used)
            for picked, left in picks
            for dim, used in with_axes
            if used <= left
        ]
    return picks


def _elements(way: Assignment) -> int:
    """Returns the elements that one rank reads and writes, as a measure of its work."""
    return sum(layout.largest_shard for layout in (*way.operands, *way.results))
