"""Moves reshards along chains of ops to where they send less, once every op has an assignment.

The sweeps decide one op at a time, so they cannot see that two chains from one value need the same
reshard, or that a reshard is cheaper before an `expand`. This tries a layout on one value, spreads
it from op to op in both directions, and keeps as much of that change as saves the most bytes.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Protocol

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.maps import MapOp
from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.constrain import ConstrainOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import ITEM_SIZES, tensor_of
from shardir.dialects.rules.assignment import Assignment, assignment_of, complete, splits_in
from shardir.dialects.rules.rule import Factors, factors_in
from shardir.passes.resharding import traffic
from shardir.passes.sharding.splits import merge
from shardir.passes.sharding.views import is_view
from shardir.support.caches import shape_cache

_MAX_SPREAD = 128
"""The most ops that one try changes."""
_MAX_STEPS = 4096
"""The most changes that are tried in one function, which bounds the time for a large one."""


class Decisions(Protocol):
    """How each op of a function runs, as far as that is decided."""

    assignments: dict[Operation, Assignment]

    def layout(self, value: SSAValue) -> Layout: ...

    def needs(self, value: SSAValue) -> frozenset[Layout]: ...

    def assign(self, op: Operation, assignment: Assignment) -> None: ...


class Spreading:
    """Improves `decisions`. In a model only pointwise ops and views change, as the plan has the rest."""

    def __init__(self, decisions: Decisions, *, in_model: bool) -> None:
        self.decisions = decisions
        self.in_model = in_model
        self.steps_left = _MAX_STEPS

    def improve(self, values: Iterable[SSAValue]) -> None:
        """Tries, for each of `values` that must travel, its own layout and those that it goes to."""
        values = list(values)
        has_improved = True
        while has_improved:
            has_improved = False
            for value in filter(self._bytes, values):
                layouts = {self.decisions.layout(value), *self.decisions.needs(value)}
                for layout in sorted(layouts, key=repr):
                    has_improved |= self._try(value, layout)

    def _try(self, value: SSAValue, layout: Layout) -> bool:
        """Spreads a layout from a value, and undoes all after the cheapest point on the way."""
        earlier: list[tuple[Operation, Assignment]] = []
        saved = most_saved = kept = 0
        for op, assignment in self._spread(value, layout):
            tensors = dict.fromkeys((*op.tensors, *op.results))
            earlier.append((op, self.decisions.assignments[op]))
            saved += sum(map(self._bytes, tensors))
            self.decisions.assign(op, assignment)
            saved -= sum(map(self._bytes, tensors))
            if saved > most_saved:
                most_saved = saved
                kept = len(earlier)
        for op, assignment in earlier[kept:]:
            self.decisions.assign(op, assignment)
        return kept > 0

    def _spread(self, value: SSAValue, layout: Layout) -> Iterator[tuple[RuledOp, Assignment]]:
        """Yields new assignments that suit a value's layout, from the nearest op outwards."""
        changed: set[Operation] = set()
        pending = deque([(value, layout)])
        while pending and len(changed) < _MAX_SPREAD and self.steps_left > 0:
            value, layout = pending.popleft()
            for op in (value.owner, *(use.operation for use in value.uses)):
                if (
                    isinstance(op, RuledOp)
                    and op not in changed
                    and (new := self._suiting(op, value, layout))
                ):
                    old = self.decisions.assignments[op]
                    changes = zip(
                        (*op.tensors, *op.results), _layouts(old), _layouts(new), strict=True
                    )
                    pending += (
                        (other, after) for other, before, after in changes if before != after
                    )
                    changed.add(op)
                    self.steps_left -= 1
                    yield op, new

    def _suiting(self, op: RuledOp, value: SSAValue, layout: Layout) -> Assignment | None:
        """Returns another way to run an op, in which it makes or reads `value` split as `layout`."""
        current = self.decisions.assignments.get(op)
        if current is None or not self._may_change(op):
            return None
        if any(
            result.partial for result in current.results
        ):  # the sweeps have placed its reduction
            return None
        position = [*op.tensors, *op.results].index(value)
        factors = (*current.rule.operands, *current.rule.results)[position]
        new = _with_splits_of(current, factors, layout)
        if new is None or (_ranks_at_work(new) < _ranks_at_work(current) and not is_view(op)):
            return None
        is_admitted = not isinstance(op, ConstrainOp) or op.constraint_on(new.mesh).admits(
            *new.results
        )
        return new if is_admitted else None

    def _may_change(self, op: RuledOp) -> bool:
        if isinstance(op, ConstrainOp):
            return True
        if not isinstance(op, AtenOp) or isinstance(op, MapOp) or op.is_random:
            return False
        return not self.in_model or op.is_pointwise or is_view(op)

    def _bytes(self, value: SSAValue) -> int:
        """Returns what a busy rank sends so that all users of a value can read it."""
        elements = _traffic_to_all(self.decisions.layout(value), self.decisions.needs(value))
        return elements * ITEM_SIZES[tensor_of(value).dtype]


@shape_cache
def _with_splits_of(current: Assignment, factors: Factors, layout: Layout) -> Assignment | None:
    """Returns `current` with one tensor's `factors` split as in `layout`, if that is a change.

    The microbatches stay as they are.
    """
    rule = current.rule
    own = factors_in(factors)
    others = {factor: dim for factor, dim in enumerate(current.splits) if factor not in own}
    splits = merge([splits_in(rule, factors, layout), others], banned=dict(current.at))
    new = replace(current, splits=complete(rule, splits))
    if new == current or _microbatches(new) != _microbatches(current):
        return None
    return new if assignment_of(rule, new.operands, new.results) else None


@shape_cache
def _traffic_to_all(source: Layout, targets: frozenset[Layout]) -> int:
    """Returns the traffic to all `targets`, where each may come from one that was made before."""
    copies = [source]
    total = 0
    for target in sorted(targets, key=lambda target: (traffic(source, target), repr(target))):
        total += min(traffic(copy, target) for copy in copies)
        copies.append(target)
    return total


def _layouts(assignment: Assignment) -> tuple[Layout, ...]:
    return (*assignment.operands, *assignment.results)


def _ranks_at_work(assignment: Assignment) -> int:
    """Returns among how many ranks an op's work is shared."""
    return math.prod(axis.size for dim in assignment.splits for axis in algebra.axes_of(dim))


def _microbatches(assignment: Assignment) -> list[algebra.Dim]:
    others = frozenset(assignment.mesh.process_axes)
    return [algebra.without(dim, others) for dim in assignment.splits]
