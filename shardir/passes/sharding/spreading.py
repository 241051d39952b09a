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
from shardir.passes.sharding.assignment_search import other_ways
from shardir.passes.sharding.splits import merge
from shardir.passes.sharding.views import is_view
from shardir.support.caches import shape_cache

_MAX_SPREAD = 128
"""The most ops that one try changes."""
_MAX_STEPS = 4096
"""The most changes that are tried in one function, which bounds the time for a large one."""
_MAX_STEPS_BY_OP = 1024
"""The most of those that start from an op's other ways to run, of which there are many."""

_Changes = Iterator[tuple[RuledOp, Assignment]]
"""One try. Each change is worked out once those before it have been made."""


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
        """Tries changes around each of `values` that must travel, for as long as one helps."""
        values = list(values)
        while self._try_all(self._other_layouts(values)):
            pass
        is_one_op = (
            len({op for value in values for op in _ops_at(value)}) < 2
        )  # and so solved exactly
        if not self.in_model and not is_one_op:
            self.steps_left = min(self.steps_left, _MAX_STEPS_BY_OP)
            while self._try_all(self._other_ways(values)):
                pass

    def _try_all(self, tries: Iterable[_Changes]) -> bool:
        """Returns whether any of the tries has helped."""
        has_helped = False
        for changes in tries:
            if self.steps_left <= 0:
                return False
            has_helped |= self._try(changes)
        return has_helped

    def _other_layouts(self, values: Iterable[SSAValue]) -> Iterator[_Changes]:
        """Yields a try for the layout that each value has, and for each that it goes to."""
        for value in filter(self._bytes, values):
            for layout in sorted(self._near(value), key=repr):
                yield self._spread([(value, layout)], set())

    def _other_ways(self, values: Iterable[SSAValue]) -> Iterator[_Changes]:
        """Yields a try for each other way to run an op that makes or reads one of the values."""
        for op in dict.fromkeys(
            op for value in filter(self._bytes, values) for op in _ops_at(value)
        ):
            current = self.decisions.assignments.get(op)
            if current is None or not self._may_change(op) or self._reduces_as_written(op):
                continue
            for way in other_ways(current, tuple(map(self._near, (*op.tensors, *op.results)))):
                if self._allows(op, way):
                    yield self._spread_from(op, way)

    def _try(self, changes: _Changes) -> bool:
        """Makes the changes, and undoes all after the cheapest point on the way."""
        earlier: list[tuple[Operation, Assignment]] = []
        saved = most_saved = kept = 0
        for op, assignment in changes:
            self.steps_left -= 1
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

    def _spread_from(self, op: RuledOp, way: Assignment) -> _Changes:
        wanted = self._changed_layouts(op, way)
        yield op, way
        yield from self._spread(wanted, {op})

    def _spread(
        self, wanted: Iterable[tuple[SSAValue, Layout]], changed: set[Operation]
    ) -> _Changes:
        """Yields new assignments that suit the `wanted` layouts, from the nearest op outwards."""
        pending = deque(wanted)
        while pending and len(changed) < _MAX_SPREAD:
            value, layout = pending.popleft()
            for op in _ops_at(value):
                if op not in changed and (new := self._suiting(op, value, layout)):
                    pending += self._changed_layouts(op, new)
                    changed.add(op)
                    yield op, new

    def _changed_layouts(self, op: RuledOp, new: Assignment) -> list[tuple[SSAValue, Layout]]:
        old = self.decisions.assignments[op]
        layouts = zip((*op.tensors, *op.results), _layouts(old), _layouts(new), strict=True)
        return [(value, after) for value, before, after in layouts if before != after]

    def _suiting(self, op: RuledOp, value: SSAValue, layout: Layout) -> Assignment | None:
        """Returns another way to run an op, in which it makes or reads `value` split as `layout`."""
        current = self.decisions.assignments.get(op)
        if current is None or current.carried or not self._may_change(op):
            return None
        if self._reduces_as_written(op):
            return None
        position = [*op.tensors, *op.results].index(value)
        factors = (*current.rule.operands, *current.rule.results)[position]
        new = _with_splits_of(current, factors, layout)
        return new if new and self._allows(op, new) else None

    def _reduces_as_written(self, op: RuledOp) -> bool:
        """Returns whether an op takes its operands as they lie, and gives partial results.

        That is the parallelism that those layouts ask for.
        """
        current = self.decisions.assignments[op]
        is_partial = any(result.partial for result in current.results)
        reads = zip(op.tensors, current.operands, strict=True)
        return is_partial and all(self._lies_as(value, layout) for value, layout in reads)

    def _lies_as(self, value: SSAValue, layout: Layout) -> bool:
        own = self.decisions.layout(value)
        return own == layout or not (own.split_axes or own.partial)

    def _allows(self, op: RuledOp, new: Assignment) -> bool:
        """Returns whether an op may run so. Only a cheap one may have fewer ranks share its work."""
        if isinstance(op, ConstrainOp):
            return not new.carried and op.constraint_on(new.mesh).admits(*new.results)
        is_cheap = is_view(op) or (not self.in_model and isinstance(op, AtenOp) and op.is_pointwise)
        return is_cheap or _ranks_at_work(new) >= _ranks_at_work(self.decisions.assignments[op])

    def _near(self, value: SSAValue) -> frozenset[Layout]:
        return self.decisions.needs(value) | {self.decisions.layout(value)}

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
    largest = [x for x in targets if not any(y != x and y.contains(x) for y in targets)]
    for target in sorted(largest, key=lambda target: (traffic(source, target), repr(target))):
        total += min(traffic(copy, target) for copy in copies)
        copies.append(target)
    return total


def _ops_at(value: SSAValue) -> list[RuledOp]:
    """Returns the op that makes a value and those that read it, where they have rules."""
    ops = (value.owner, *(use.operation for use in value.uses))
    return [op for op in ops if isinstance(op, RuledOp)]


def _layouts(assignment: Assignment) -> tuple[Layout, ...]:
    return (*assignment.operands, *assignment.results)


def _ranks_at_work(assignment: Assignment) -> int:
    """Returns among how many ranks an op's work is shared."""
    return math.prod(axis.size for dim in assignment.splits for axis in algebra.axes_of(dim))


def _microbatches(assignment: Assignment) -> list[algebra.Dim]:
    others = frozenset(assignment.mesh.process_axes)
    return [algebra.without(dim, others) for dim in assignment.splits]
