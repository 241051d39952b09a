"""Picking an `Assignment` for one op, which says how each factor of the op's rule is split.

`choose` works forwards from the operands, `fit` works backwards from fixed results, and `refine`
splits an op further once its users are known. All three are pure and cached, so a repeated layer is
decided once. `cheapest.py` has the exact search, for ops whose surroundings are fully known.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout, Slice
from shardir.dialects.dist.mesh import Axis, Mesh
from shardir.dialects.rules.assignment import Assignment, assignment_of, complete, splits_in
from shardir.dialects.rules.rule import Factors, Rule, factors_in
from shardir.dialects.sizes import estimate
from shardir.passes.resharding import traffic
from shardir.passes.sharding.splits import Splits, axes_in, meet, merge
from shardir.support.caches import shape_cache

Carried = dict[Axis, frozenset[int]]
"""The partial sums that pass through an op: for each axis, the operands that are partial on it."""


class OperandInfo(NamedTuple):
    """What `choose` needs to know of an operand."""

    layout: Layout
    reduced: Layout
    """The layout that it takes when its partial sums are reduced."""
    may_stay_partial: bool = False
    """Whether its reduction may wait until after the op."""
    is_weight: bool = False
    copies: frozenset[Layout] = frozenset()
    """Layouts to which earlier ops have resharded it already."""


@shape_cache
def choose(
    rule: Rule,
    mesh: Mesh,
    operands: tuple[OperandInfo, ...],
    preferred: tuple[Layout | None, ...],
    feeds_sum: bool,
) -> Assignment:
    """Returns a cheap way to run an op whose users are not decided yet.

    In each candidate, one operand keeps its splits and the others keep what they can. `preferred`
    are the layouts that the results will have to take later. `feeds_sum` says that the result is
    added to more terms, which may be partial too.
    """
    at = next((operand.layout.at for operand in operands if operand.layout.at), ())
    carriable = _carriable(rule, operands, feeds_sum)
    carried = {axis: group for axis, group in carriable.items() if axis not in dict(at)}
    # An axis cannot both split a factor and carry a sum. Before a sum, also try keeping it free.
    reservations = ([], list(carried) if feeds_sum else [])
    candidates: list[Assignment] = []
    for brought in _starting_points(rule, operands, carried, preferred[0]):
        for order, reserved in itertools.product(_each_first(brought), reservations):
            splits = merge(order, banned=[*dict(at), *reserved])
            candidates.append(_carrying_what_it_can(rule, mesh, splits, carried, at))
    distinct = dict.fromkeys(candidates)
    return min(distinct, key=lambda candidate: _cost(candidate, operands, preferred))


@shape_cache
def fit(
    rule: Rule,
    operands: tuple[Layout, ...],
    results: tuple[Layout, ...],
    weights: tuple[bool, ...] = (),
) -> Assignment | None:
    """Returns the assignment that gives exactly `results` and moves `operands` least.

    Returns None if the rule cannot give those results. `weights` tells which operands are weights,
    which keep their tensor-parallel axes if they can.
    """
    if exact := assignment_of(rule, operands, results):
        return exact
    fitting = [way for way in _ways_towards(rule, operands, results) if way.results == results]
    infos = [
        OperandInfo(layout, layout, is_weight=bool(weights) and weights[index])
        for index, layout in enumerate(operands)
    ]
    no_preference = [None] * len(results)
    return min(fitting, key=lambda way: _cost(way, infos, no_preference), default=None)


@shape_cache
def refine(current: Assignment, needs: tuple[frozenset[Layout], ...]) -> Assignment:
    """Returns `current`, split further where every use would slice the results anyway.

    `needs` has, for each result, the layouts in which it is read.
    """
    rule = current.rule
    wanted = [
        splits_in(rule, factors, meet(uses))
        for factors, uses in zip(rule.results, needs, strict=True)
        if uses
    ]
    taken = [*dict(current.carried), *dict(current.at)]
    splits = merge([dict(enumerate(current.splits)), *wanted[:1]], banned=taken)
    finer = Assignment(rule, current.mesh, complete(rule, splits), current.carried, current.at)
    is_worse = any(map(_serves_worse, current.results, finer.results, needs))
    return current if is_worse else finer


def _serves_worse(before: Layout, after: Layout, uses: frozenset[Layout]) -> bool:
    """Returns whether a result's new layout changes its partial sums, or sends more to a use."""
    if uses and after.partial != before.partial:
        return True
    return any(traffic(after, use) > traffic(before, use) for use in uses)


def _carrying_what_it_can(
    rule: Rule, mesh: Mesh, splits: Splits, carried: Carried, at: Slice
) -> Assignment:
    """Returns the assignment with `splits` that carries the sums whose axes split nothing."""
    used = axes_in(splits)
    passing = tuple((axis, group) for axis, group in sorted(carried.items()) if axis not in used)
    return Assignment(rule, mesh, complete(rule, splits), passing, at)


def _ways_towards(
    rule: Rule, operands: Sequence[Layout], results: Sequence[Layout]
) -> Iterator[Assignment]:
    """Yields the candidates for `fit`.

    The results fix the splits of their own factors. That leaves the axes on which they are partial.
    Each must either split a factor that the op sums over, or be carried from an operand.
    """
    mesh = results[0].mesh
    at = results[0].at
    pending = {axis for layout in results for axis in layout.partial} - set(dict(at))
    fixed = merge(_splits_of(rule, rule.results, results), banned=dict(at))
    unavailable = (set(mesh.axes) - pending) | axes_in(fixed)
    summed = factors_in(*rule.operands) - factors_in(*rule.results) - rule.whole
    brought = [
        {factor: dim for factor, dim in own.items() if factor in summed}
        for own in _splits_of(rule, rule.operands, operands)
    ]
    for order in _each_first(brought):
        splits = fixed | merge(order, banned=unavailable)
        carried: Carried = {}
        for axis in sorted(pending - axes_in(splits)):
            partial = {index for index, layout in enumerate(operands) if axis in layout.partial}
            groups = [group for group in rule.linear if group & partial]
            if summed and not groups:
                largest = max(summed, key=estimate(rule.sizes).__getitem__)
                splits[largest] = algebra.subdivisions(complete(rule, splits)[largest], (axis,))[-1]
            elif rule.linear:
                carried[axis] = (groups or rule.linear)[0]
        yield Assignment(rule, mesh, complete(rule, splits), tuple(carried.items()), at)


def _starting_points(
    rule: Rule, operands: Sequence[OperandInfo], carried: Carried, preferred: Layout | None
) -> Iterator[list[Splits]]:
    """Yields the splits that the operands bring: as they are, then with each existing copy."""
    layouts = [_arriving_layout(operand, carried) for operand in operands]
    of_result: list[Splits] = []
    if preferred and rule.reduced(0):
        # A gradient may be made in its parameter's layout, and then needs no reduction.
        data_axes = (axis for axis in preferred.split_axes if axis.splits_batch)
        of_result = [splits_in(rule, rule.results[0], preferred.without(data_axes))]
    yield _splits_of(rule, rule.operands, layouts) + of_result
    for index, operand in enumerate(operands):
        for copy in sorted(operand.copies, key=repr):
            with_copy = [*layouts[:index], copy, *layouts[index + 1 :]]
            yield _splits_of(rule, rule.operands, with_copy) + of_result


def _arriving_layout(operand: OperandInfo, carried: Carried) -> Layout:
    partial = operand.layout.partial
    stays_partial = partial and carried.keys() >= set(partial)
    return operand.layout if stays_partial else operand.reduced


def _splits_of(rule: Rule, tensors: Sequence[Factors], layouts: Sequence[Layout]) -> list[Splits]:
    pairs = zip(tensors, layouts, strict=True)
    return [splits_in(rule, factors, layout) for factors, layout in pairs]


def _each_first(brought: Sequence[Splits]) -> Iterator[list[Splits]]:
    """Yields orders for `merge`, which favours the first: one with each distinct split in front."""
    by_content = {tuple(splits.items()): splits for splits in brought if splits}
    distinct = list(by_content.values()) or [{}]
    return ([leader, *distinct] for leader in distinct)


def _carriable(rule: Rule, operands: Sequence[OperandInfo], feeds_sum: bool) -> Carried:
    """Returns the partial sums that may pass through, with the operands that must then be partial.

    A replicated term becomes partial at no cost, which pays if one reduction then serves two terms.
    """
    carried: Carried = {}
    partial = {index for index, operand in enumerate(operands) if operand.may_stay_partial}
    for axis in sorted({axis for index in partial for axis in operands[index].layout.partial}):
        pending = {index for index in partial if axis in operands[index].layout.partial}
        for group in rule.linear:
            has_one_shape = len({operands[index].layout.shape for index in group}) == 1
            shares_a_reduction = len(group & partial) > 1 or (feeds_sum and has_one_shape)
            if group <= pending or (group & pending and shares_a_reduction):
                carried.setdefault(axis, group)
    return carried


class _Cost(NamedTuple):
    """What an assignment costs. Costs compare field by field, so the first field matters most."""

    moved_axes: int
    """How many axes move that had better stay: the data axes of activations, and the other axes of
    weights and of preferred layouts.

    Keeping those in place may force another operand to move. That reshard is usually shared, since
    a gradient that one product gathers is needed by the next one too. Where it is not,
    `insert-reshards` finds the cheaper way.
    """
    moves_now: bool
    """Whether data moves before this op. A reshard that is put off may be shared, or not needed."""
    elements: int
    resharded_operands: int


def _cost(
    candidate: Assignment, operands: Sequence[OperandInfo], preferred: Sequence[Layout | None]
) -> _Cost:
    moved_axes = 0
    sent_before: list[int] = []
    for operand, needed in zip(operands, candidate.operands, strict=True):
        moved_axes += _moved_axes(operand.reduced, needed, data_axes=not operand.is_weight)
        sent_before.append(0 if needed in operand.copies else traffic(operand.layout, needed))
    sent_after = 0
    for result, layout in zip(candidate.results, preferred, strict=True):
        if layout:
            moved_axes += _moved_axes(layout, result, data_axes=False)
        sent_after += traffic(result, layout or result.with_partial(()))
    resharded = len([elements for elements in sent_before if elements])
    return _Cost(moved_axes, resharded > 0, sum(sent_before) + sent_after, resharded)


def _moved_axes(planned: Layout, actual: Layout, data_axes: bool) -> int:
    """Returns how many of the data axes, or of the others, no longer cut where they did."""
    return sum(
        1
        for here, there in zip(planned.dims, actual.dims, strict=True)
        for axis in algebra.axes_of(here)
        if axis.splits_batch == data_axes and _cut_by(here, axis) != _cut_by(there, axis)
    )


def _cut_by(dim: Dim, axis: Axis) -> Dim:
    """Returns `dim` with no split but that of `axis`."""
    return algebra.without(dim, frozenset(algebra.axes_of(dim)) - {axis})
