"""Choosing how one op runs, before its users are decided.

These functions are pure and cached, so a repeated layer is decided once.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardir.caches import shape_cache
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis, Mesh
from shardir.dialects.rules.assignment import Assignment, assignment_of, complete, splits_in
from shardir.dialects.rules.rule import Factors, Rule, factors_in
from shardir.dialects.sizes import estimate
from shardir.passes.resharding import traffic

Splits = dict[int, Dim]
"""How some of a rule's factors are split."""
Carried = dict[Axis, frozenset[int]]
"""The partial sums that pass through an op: for each axis, the operands that are partial on it."""


class OperandInfo(NamedTuple):
    """What `choose` needs to know of an operand."""

    layout: Layout
    reduced: Layout
    """The layout that it takes when its partial sums are reduced."""
    may_stay_partial: bool = False
    is_weight: bool = False
    copies: frozenset[Layout] = frozenset()
    """Layouts to which earlier ops have resharded it already."""


@shape_cache
def choose(
    rule: Rule, mesh: Mesh, operands: tuple[OperandInfo, ...], preferred: tuple[Layout | None, ...], feeds_sum: bool
) -> Assignment:
    """The cheapest assignment in which one operand keeps its splits and the others keep what they can.

    `preferred` are the layouts that the results will have to take later. `feeds_sum` says that the result is added
    to more terms, which may be partial too.
    """
    at = next((operand.layout.at for operand in operands if operand.layout.at), ())
    carried = {axis: group for axis, group in _carriable(rule, operands, feeds_sum).items() if axis not in dict(at)}
    candidates: list[Assignment] = []
    for brought in _starting_points(rule, operands, carried, preferred[0]):
        for order, reserved in itertools.product(_each_first(brought), ([], list(carried) if feeds_sum else [])):
            splits = merge(order, banned=[*dict(at), *reserved])
            passing = tuple(item for item in sorted(carried.items()) if item[0] not in _axes_in(splits))
            candidates.append(Assignment(rule, mesh, complete(rule, splits), passing, at))
    return min(dict.fromkeys(candidates), key=lambda candidate: _cost(candidate, operands, preferred))


@shape_cache
def fit(
    rule: Rule, operands: tuple[Layout, ...], results: tuple[Layout, ...], weights: tuple[bool, ...] = ()
) -> Assignment | None:
    """The assignment that gives exactly `results` and moves `operands` least, or None if the rule has none.

    `weights` tells which operands are weights. They keep their tensor-parallel axes if they can.
    """
    if exact := assignment_of(rule, operands, results):
        return exact
    mesh, at = results[0].mesh, results[0].at
    pending = {axis for layout in results for axis in layout.partial} - set(dict(at))
    kept = merge(_splits_of(rule, rule.results, results), banned=dict(at))
    summed = factors_in(*rule.operands) - factors_in(*rule.results) - rule.whole
    brought = [{f: dim for f, dim in own.items() if f in summed} for own in _splits_of(rule, rule.operands, operands)]
    candidates: list[Assignment] = []
    for order in _each_first(brought):
        splits = kept | merge(order, banned=set(mesh.axes) - pending | _axes_in(kept))
        carried: Carried = {}
        for axis in sorted(pending - _axes_in(splits)):
            groups = [group for group in rule.linear if any(axis in operands[i].partial for i in group)]
            if summed and not groups:
                factor = max(summed, key=estimate(rule.sizes).__getitem__)
                splits[factor] = algebra.subdivisions(complete(rule, splits)[factor], (axis,))[-1]
            elif rule.linear:
                carried[axis] = (groups or rule.linear)[0]
        candidates.append(Assignment(rule, mesh, complete(rule, splits), tuple(carried.items()), at))
    fitting = [candidate for candidate in candidates if candidate.results == results]
    sources = [OperandInfo(layout, layout, is_weight=any(weights[i : i + 1])) for i, layout in enumerate(operands)]
    return min(fitting, key=lambda candidate: _cost(candidate, sources, [None] * len(results)), default=None)


@shape_cache
def refine(current: Assignment, needs: tuple[frozenset[Layout], ...]) -> Assignment:
    """`current`, split further along the axes by which every use would slice the results anyway."""
    rule = current.rule
    wanted = [splits_in(rule, factors, meet(uses)) for factors, uses in zip(rule.results, needs, strict=True) if uses]
    taken = [*dict(current.carried), *dict(current.at)]
    splits = merge([dict(enumerate(current.splits)), *wanted[:1]], banned=taken)
    finer = Assignment(rule, current.mesh, complete(rule, splits), current.carried, current.at)
    for before, after, uses in zip(current.results, finer.results, needs, strict=True):
        if uses and (after.partial != before.partial or any(traffic(after, n) > traffic(before, n) for n in uses)):
            return current
    return finer


@shape_cache
def meet(layouts: frozenset[Layout]) -> Layout:
    """The finest layout from which each of `layouts` is a local slice."""
    first, *others = sorted(layouts, key=repr)
    dims: list[Dim] = []
    for dim, *rest in zip(first.dims, *(other.dims for other in others), strict=True):
        common = set(algebra.axes_of(dim)).intersection(*map(algebra.axes_of, rest))
        coarse = algebra.without(dim, frozenset(algebra.axes_of(dim)) - common)
        while not all(algebra.contains(coarse, finer) for finer in (dim, *rest)):
            coarse = algebra.without(coarse, frozenset(algebra.axes_of(coarse)[-1:]))
        dims.append(coarse)
    return Layout.of(first.mesh, dims)


def merge(order: Iterable[Splits], banned: Iterable[Axis] = ()) -> Splits:
    """The first splits, subdivided by each later one wherever its axes are still free and not `banned`."""
    merged: Splits = {}
    banned = frozenset(banned)
    for splits in order:
        for factor, dim in splits.items():
            finer = algebra.without(dim, banned | _axes_in({f: d for f, d in merged.items() if f != factor}))
            if algebra.axes_of(finer) and (factor not in merged or algebra.contains(merged[factor], finer)):
                merged[factor] = finer
    return merged


def _starting_points(
    rule: Rule, operands: Sequence[OperandInfo], carried: Carried, preferred: Layout | None
) -> Iterator[list[Splits]]:
    """The splits that the operands bring: as they are, and with each copy that exists already."""
    sources = [
        x.layout if x.layout.partial and carried.keys() >= set(x.layout.partial) else x.reduced for x in operands
    ]
    of_result: list[Splits] = []
    if preferred and rule.reduced(0):  # a gradient may be made in its parameter's layout, and then needs no reduction
        data_axes = (axis for axis in preferred.split_axes if axis.splits_batch)
        of_result = [splits_in(rule, rule.results[0], preferred.without(data_axes))]
    yield _splits_of(rule, rule.operands, sources) + of_result
    for index, operand in enumerate(operands):
        for copy in sorted(operand.copies, key=repr):
            yield _splits_of(rule, rule.operands, [*sources[:index], copy, *sources[index + 1 :]]) + of_result


def _splits_of(rule: Rule, tensors: Sequence[Factors], layouts: Sequence[Layout]) -> list[Splits]:
    return [splits_in(rule, factors, layout) for factors, layout in zip(tensors, layouts, strict=True)]


def _axes_in(splits: Splits) -> set[Axis]:
    return {axis for dim in splits.values() for axis in algebra.axes_of(dim)}


def _each_first(brought: Sequence[Splits]) -> Iterator[list[Splits]]:
    """Orders of the splits for `merge`, which favours the first: one order with each distinct split in front."""
    distinct = list({tuple(splits.items()): splits for splits in brought if splits}.values()) or [{}]
    return ([leader, *distinct] for leader in distinct)


def _carriable(rule: Rule, operands: Sequence[OperandInfo], feeds_sum: bool) -> Carried:
    """The partial sums that may pass through, with the operands that must then be partial.

    A replicated term becomes partial at no cost, which pays when it lets one reduction serve two terms.
    """
    carried: Carried = {}
    partial = {i for i, operand in enumerate(operands) if operand.may_stay_partial}
    for axis in sorted({axis for i in partial for axis in operands[i].layout.partial}):
        pending = {i for i in partial if axis in operands[i].layout.partial}
        for group in rule.linear:
            alike = len({operands[i].layout.shape for i in group}) == 1
            if group <= pending or (group & pending and (len(group & partial) > 1 or (feeds_sum and alike))):
                carried.setdefault(axis, group)
    return carried


class _Cost(NamedTuple):
    """What an assignment costs. Costs compare field by field, so the first field matters most."""

    moved_axes: int
    """How many axes move that had better stay: the data axes of activations, and the other axes of weights and of
    preferred layouts.

    Keeping those in place may force another operand to move. That reshard is usually shared, since a gradient that one
    product gathers is needed by the next one too. Where it is not, `insert-reshards` finds the cheaper way.
    """
    moves_now: bool
    """Whether data moves before this op. A reshard that is put off may be shared, or never be needed."""
    elements: int
    resharded_operands: int


def _cost(candidate: Assignment, operands: Sequence[OperandInfo], preferred: Sequence[Layout | None]) -> _Cost:
    moved, now, later = 0, [], 0
    for operand, needed in zip(operands, candidate.operands, strict=True):
        moved += _moved_axes(operand.reduced, needed, data_axes=not operand.is_weight)
        now.append(0 if needed in operand.copies else traffic(operand.layout, needed))
    for result, layout in zip(candidate.results, preferred, strict=True):
        moved += _moved_axes(layout, result, data_axes=False) if layout else 0
        later += traffic(result, layout or result.with_partial(()))
    return _Cost(moved, any(now), sum(now) + later, sum(map(bool, now)))


def _moved_axes(planned: Layout, actual: Layout, data_axes: bool) -> int:
    """How many of the data axes, or of the others, no longer cut where they did."""
    return sum(
        axis.splits_batch == data_axes and _only(here, axis) != _only(there, axis)
        for here, there in zip(planned.dims, actual.dims, strict=True)
        for axis in algebra.axes_of(here)
    )


def _only(dim: Dim, axis: Axis) -> Dim:
    return algebra.without(dim, frozenset(algebra.axes_of(dim)) - {axis})
