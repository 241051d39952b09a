"""Choosing how one op runs. These functions are pure and cached, so a repeated layer is decided once."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import DATA_AXES, Axis, Mesh
from shardir.dialects.rules.assignment import Assignment, assignment_of, complete, splits_in
from shardir.dialects.rules.rule import Factors, Rule, factors_in
from shardir.passes.resharding import traffic

Splits = dict[int, Dim]
Carried = dict[Axis, frozenset[int]]


class Offer(NamedTuple):
    """An operand, as the op finds it."""

    layout: Layout
    settled: Layout
    """Its layout once nothing is pending."""
    may_stay_partial: bool = False
    is_weight: bool = False
    ready: frozenset[Layout] = frozenset()
    """Layouts that earlier ops have already paid for."""


@cache
def choose(
    rule: Rule, mesh: Mesh, offers: tuple[Offer, ...], wishes: tuple[Layout | None, ...], sum_goes_on: bool
) -> Assignment:
    """The cheapest assignment in which one operand keeps its splits and the others keep what they can.

    `wishes` are the layouts that the results will have to take. `sum_goes_on` says that the result is added
    to more terms, which may be partial too.
    """
    at = next((offer.layout.at for offer in offers if offer.layout.at), ())
    carried = {axis: group for axis, group in _carriable(rule, offers, sum_goes_on).items() if axis not in dict(at)}
    candidates: list[Assignment] = []
    for offered in _starting_points(rule, offers, carried, wishes[0]):
        for order, reserved in itertools.product(_each_first(offered), ([], list(carried) if sum_goes_on else [])):
            splits = merge(order, banned=[*dict(at), *reserved])
            passing = tuple(item for item in sorted(carried.items()) if item[0] not in _axes_in(splits))
            candidates.append(Assignment(rule, mesh, complete(rule, splits), passing, at))
    return min(dict.fromkeys(candidates), key=lambda candidate: _cost(candidate, offers, wishes))


@cache
def fit(
    rule: Rule, operands: tuple[Layout, ...], results: tuple[Layout, ...], weights: tuple[bool, ...] = ()
) -> Assignment | None:
    """The assignment that gives exactly `results` and moves `operands` least, `weights` last, if the rule has one."""
    if exact := assignment_of(rule, operands, results):
        return exact
    mesh, at = results[0].mesh, results[0].at
    pending = {axis for layout in results for axis in layout.partial} - set(dict(at))
    kept = merge(_splits_of(rule, rule.results, results), banned=dict(at))
    summed = factors_in(*rule.operands) - factors_in(*rule.results) - rule.whole
    offered = [{f: dim for f, dim in own.items() if f in summed} for own in _splits_of(rule, rule.operands, operands)]
    candidates: list[Assignment] = []
    for order in _each_first(offered):
        splits = kept | merge(order, banned=set(mesh.axes) - pending | _axes_in(kept))
        carried: Carried = {}
        for axis in sorted(pending - _axes_in(splits)):
            groups = [group for group in rule.linear if any(axis in operands[i].partial for i in group)]
            if summed and not groups:
                factor = max(summed, key=rule.sizes.__getitem__)
                splits[factor] = algebra.subdivisions(complete(rule, splits)[factor], (axis,))[-1]
            elif rule.linear:
                carried[axis] = (groups or rule.linear)[0]
        candidates.append(Assignment(rule, mesh, complete(rule, splits), tuple(carried.items()), at))
    fitting = [candidate for candidate in candidates if candidate.results == results]
    offers = [Offer(layout, layout, is_weight=any(weights[i : i + 1])) for i, layout in enumerate(operands)]
    return min(fitting, key=lambda candidate: _cost(candidate, offers, [None] * len(results)), default=None)


@cache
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


@cache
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


def merge(offers: Iterable[Splits], banned: Iterable[Axis] = ()) -> Splits:
    """The first offer's splits, subdivided by each later one wherever its axes are still free."""
    splits: Splits = {}
    banned = frozenset(banned)
    for offer in offers:
        for factor, dim in offer.items():
            finer = algebra.without(dim, banned | _axes_in({f: d for f, d in splits.items() if f != factor}))
            if algebra.axes_of(finer) and (factor not in splits or algebra.contains(splits[factor], finer)):
                splits[factor] = finer
    return splits


def _starting_points(
    rule: Rule, offers: Sequence[Offer], carried: Carried, wish: Layout | None
) -> Iterator[list[Splits]]:
    """The splits that the operands bring: as they are, and with each copy that is already paid for."""
    sources = [o.layout if o.layout.partial and carried.keys() >= set(o.layout.partial) else o.settled for o in offers]
    wished: list[Splits] = []
    if wish and rule.reduced(0):  # a gradient is better made in its parameter's layout than made whole and scattered
        wished = [splits_in(rule, rule.results[0], wish.without(a for a in wish.split_axes if a.name in DATA_AXES))]
    yield _splits_of(rule, rule.operands, sources) + wished
    for index, offer in enumerate(offers):
        for copy in sorted(offer.ready, key=repr):
            yield _splits_of(rule, rule.operands, [*sources[:index], copy, *sources[index + 1 :]]) + wished


def _splits_of(rule: Rule, tensors: Sequence[Factors], layouts: Sequence[Layout]) -> list[Splits]:
    return [splits_in(rule, factors, layout) for factors, layout in zip(tensors, layouts, strict=True)]


def _axes_in(splits: Splits) -> set[Axis]:
    return {axis for dim in splits.values() for axis in algebra.axes_of(dim)}


def _each_first(offers: Sequence[Splits]) -> Iterator[list[Splits]]:
    distinct = list({tuple(offer.items()): offer for offer in offers if offer}.values()) or [{}]
    return ([leader, *distinct] for leader in distinct)


def _carriable(rule: Rule, offers: Sequence[Offer], sum_goes_on: bool) -> Carried:
    """The partial sums that may pass through, with the operands that must then be partial.

    A whole term joins a partial sum at no cost, which pays when it lets one reduction serve two terms.
    """
    carried: Carried = {}
    partial = {i for i, offer in enumerate(offers) if offer.may_stay_partial}
    for axis in {axis for i in partial for axis in offers[i].layout.partial}:
        pending = {i for i in partial if axis in offers[i].layout.partial}
        for group in rule.linear:
            alike = len({offers[i].layout.shape for i in group}) == 1
            if group <= pending or (group & pending and (len(group & partial) > 1 or (sum_goes_on and alike))):
                carried.setdefault(axis, group)
    return carried


def _cost(candidate: Assignment, offers: Sequence[Offer], wishes: Sequence[Layout | None]) -> tuple[int, ...]:
    """First keeps what the plan says, then prefers to move nothing now, then moves least in all."""
    broken, moves, later = 0, [], 0
    for offer, needed in zip(offers, candidate.operands, strict=True):
        broken += _strays(offer.settled, needed, data_axes=not offer.is_weight)
        moves.append(0 if needed in offer.ready else traffic(offer.layout, needed))
    for result, wish in zip(candidate.results, wishes, strict=True):
        broken += _strays(wish, result, data_axes=False) if wish else 0
        later += traffic(result, wish or result.with_partial(()))
    return broken, any(moves), sum(moves) + later, sum(map(bool, moves))


def _strays(planned: Layout, actual: Layout, data_axes: bool) -> int:
    """How many of the data axes, or of the others, no longer cut where they did."""
    return sum(
        (axis.name in DATA_AXES) == data_axes and _only(here, axis) != _only(there, axis)
        for here, there in zip(planned.dims, actual.dims, strict=True)
        for axis in algebra.axes_of(here)
    )


def _only(dim: Dim, axis: Axis) -> Dim:
    return algebra.without(dim, frozenset(algebra.axes_of(dim)) - {axis})
