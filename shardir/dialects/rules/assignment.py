"""Assignments, which apply a rule to a mesh: a split for each factor, from which every tensor's layout follows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from shardir.caches import shape_cache
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim
from shardir.dialects.dist.layout import Layout, Slice
from shardir.dialects.dist.mesh import Axis, Mesh
from shardir.dialects.rules.rule import Factors, Rule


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

    @cached_property
    def operands(self) -> tuple[Layout, ...]:
        return tuple(
            Layout.of(self.mesh, self._dims(factors), (a for a, group in self.carried if i in group), at=self.at)
            for i, factors in enumerate(self.rule.operands)
        )

    @cached_property
    def results(self) -> tuple[Layout, ...]:
        carried, reduction = tuple(axis for axis, _ in self.carried), self.rule.reduction or "sum"
        return tuple(
            Layout.of(self.mesh, self._dims(factors), carried + self._reduced_axes(i), reduction, self.at)
            for i, factors in enumerate(self.rule.results)
        )

    def _dims(self, factors: Factors) -> list[Dim]:
        return [algebra.join(self.splits[factor] for factor in dim) for dim in factors]

    def _reduced_axes(self, result: int) -> Axes:
        return tuple(axis for factor in self.rule.reduced(result) for axis in algebra.axes_of(self.splits[factor]))


@shape_cache
def splits_in(rule: Rule, factors: Factors, layout: Layout) -> dict[int, Dim]:
    """How a tensor's layout splits the rule's factors. Splits that the rule cannot express are left out."""
    splits: dict[int, Dim] = {}
    for dim, ids in zip(layout.dims, factors, strict=True):
        sizes = tuple(rule.sizes[factor] for factor in ids)
        while (parts := algebra.cut(dim, sizes)) is None:
            dim = algebra.without(dim, frozenset(algebra.axes_of(dim)[-1:]))
        splits |= {f: part for f, part in zip(ids, parts, strict=True) if algebra.axes_of(part) and f not in rule.whole}
    return splits


@shape_cache
def assignment_of(rule: Rule, operands: tuple[Layout, ...], results: tuple[Layout, ...]) -> Assignment | None:
    """The assignment that has exactly these layouts, or None if they break the rule."""
    tensors = list(zip((*rule.operands, *rule.results), (*operands, *results), strict=True))
    pending = {axis for layout in operands for axis in layout.partial}
    carried = tuple((a, frozenset(i for i, x in enumerate(operands) if a in x.partial)) for a in sorted(pending))
    if carried and any(group not in rule.linear for _, group in carried):
        return None
    # A flattened dim can be cut in several ways, so the tensors that have its factors apart decide first.
    splits: dict[int, Dim] = {}
    for factors, layout in sorted(tensors, key=lambda tensor: sum(map(len, tensor[0])) - len(tensor[0])):
        taken = {axis for dim in splits.values() for axis in algebra.axes_of(dim)}
        for factor, dim in splits_in(rule, factors, layout).items():
            if factor not in splits and taken.isdisjoint(algebra.axes_of(dim)):
                splits[factor] = dim
    used = [axis for dim in splits.values() for axis in algebra.axes_of(dim)]
    if not pending.union(axis for axis, _ in results[0].at).isdisjoint(used) or pending & {a for a, _ in results[0].at}:
        return None
    found = Assignment(rule, results[0].mesh, complete(rule, splits), carried, results[0].at)
    return found if (found.operands, found.results) == (operands, results) else None


def complete(rule: Rule, splits: dict[int, Dim]) -> tuple[Dim, ...]:
    """A split for every factor: the given ones, and the rest whole."""
    return tuple(splits.get(factor) or algebra.whole(size) for factor, size in enumerate(rule.sizes))


def describe(layouts: Sequence[Layout]) -> str:
    return "(" + "; ".join(map(str, layouts)) + ")"
