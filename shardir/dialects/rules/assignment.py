"""Applies a rule to a mesh.

An assignment chooses a split for each factor of a rule, and every tensor's layout follows from
that. For `ik,kj->ij`, splitting `k` over `tp` gives the operands `[_, tp]` and `[tp, _]`, and a
result that is a partial sum over `tp`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.layout import Layout, Slice
from shardir.dialects.dist.mesh import Axis, Mesh
from shardir.dialects.rules.rule import Factors, Rule
from shardir.support.caches import shape_cache


@dataclass(frozen=True)
class Assignment:
    """One way to run an op on a mesh with no communication."""

    rule: Rule
    mesh: Mesh
    splits: tuple[Dim, ...]
    """The split of each of the rule's factors."""
    carried: tuple[tuple[Axis, frozenset[int]], ...] = ()
    """The partial sums that pass through: each axis, with the operands that are pending on it."""
    at: Slice = ()
    """The slice of the mesh whose ranks run the op."""

    @cached_property
    def operands(self) -> tuple[Layout, ...]:
        """The layouts that the operands must have."""
        layouts = []
        for index, factors in enumerate(self.rule.operands):
            partial = [axis for axis, group in self.carried if index in group]
            layouts.append(Layout.of(self.mesh, self._dims(factors), partial, at=self.at))
        return tuple(layouts)

    @cached_property
    def results(self) -> tuple[Layout, ...]:
        """The layouts that the results then have."""
        carried = tuple(axis for axis, _ in self.carried)
        reduction = self.rule.reduction or "sum"
        layouts = []
        for index, factors in enumerate(self.rule.results):
            partial = carried + self._reduced_axes(index)
            layouts.append(Layout.of(self.mesh, self._dims(factors), partial, reduction, self.at))
        return tuple(layouts)

    def _dims(self, factors: Factors) -> list[Dim]:
        return [algebra.join(self.splits[factor] for factor in dim) for dim in factors]

    def _reduced_axes(self, result: int) -> Axes:
        """Returns the axes that split a factor which the result is a reduction over."""
        splits = [self.splits[factor] for factor in self.rule.reduced(result)]
        return tuple(axis for split in splits for axis in algebra.axes_of(split))


@shape_cache
def splits_in(rule: Rule, factors: Factors, layout: Layout) -> dict[int, Dim]:
    """Returns how a tensor's layout splits the rule's factors, by the factors' numbers.

    `factors` are the tensor's own. Splits that the rule cannot express are left out.
    """
    splits: dict[int, Dim] = {}
    for dim, ids in zip(layout.dims, factors, strict=True):
        sizes = tuple(rule.sizes[factor] for factor in ids)
        # Gather the innermost axis until the dim can be cut into the rule's factors.
        while (parts := algebra.cut(dim, sizes)) is None:
            dim = algebra.without(dim, frozenset(algebra.axes_of(dim)[-1:]))
        for factor, part in zip(ids, parts, strict=True):
            if algebra.axes_of(part) and factor not in rule.whole:
                splits[factor] = part
    return splits


@shape_cache
def assignment_of(
    rule: Rule, operands: tuple[Layout, ...], results: tuple[Layout, ...]
) -> Assignment | None:
    """Returns the assignment that has exactly these layouts, or None if they break the rule."""
    tensors = list(zip((*rule.operands, *rule.results), (*operands, *results), strict=True))
    pending = {axis for layout in operands for axis in layout.partial}
    carried = tuple((axis, _pending_on(axis, operands)) for axis in sorted(pending))
    if carried and any(group not in rule.linear for _, group in carried):
        return None
    splits = _splits_in_all(rule, tensors)
    at = results[0].at
    fixed = {axis for axis, _ in at}
    splitting = {axis for dim in splits.values() for axis in algebra.axes_of(dim)}
    # An axis does one job in a layout: it splits a dim, is pending, or is fixed by the slice.
    if pending & splitting or fixed & splitting or pending & fixed:
        return None
    found = Assignment(rule, results[0].mesh, complete(rule, splits), carried, at)
    return found if found.operands == operands and found.results == results else None


def _pending_on(axis: Axis, operands: Sequence[Layout]) -> frozenset[int]:
    return frozenset(index for index, layout in enumerate(operands) if axis in layout.partial)


def _splits_in_all(rule: Rule, tensors: list[tuple[Factors, Layout]]) -> dict[int, Dim]:
    """Returns each factor's split, as the first tensor that splits it has it."""
    splits: dict[int, Dim] = {}
    # A flattened dim can be cut in several ways, so the tensors that have its factors apart decide
    # first.
    for factors, layout in sorted(tensors, key=_flattened_factors):
        taken = {axis for dim in splits.values() for axis in algebra.axes_of(dim)}
        for factor, dim in splits_in(rule, factors, layout).items():
            if factor not in splits and taken.isdisjoint(algebra.axes_of(dim)):
                splits[factor] = dim
    return splits


def _flattened_factors(tensor: tuple[Factors, Layout]) -> int:
    """Returns how many more factors than dims a tensor has."""
    factors, _ = tensor
    return sum(map(len, factors)) - len(factors)


def complete(rule: Rule, splits: dict[int, Dim]) -> tuple[Dim, ...]:
    """Returns a split for every factor: the given ones, and the rest whole."""
    return tuple(
        splits.get(factor) or algebra.whole(size) for factor, size in enumerate(rule.sizes)
    )


def describe(layouts: Sequence[Layout]) -> str:
    """Formats layouts for a message, as `([dp, _]; [_, tp])`."""
    return "(" + "; ".join(map(str, layouts)) + ")"
