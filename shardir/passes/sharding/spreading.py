"""Moves reshards along chains of ops to where they send less, once every op has an assignment.

The sweeps decide one op at a time, so they cannot see that two chains from one value need the same
reshard, or that a reshard is cheaper before an `expand`. This tries a layout on one value, spreads
it from op to op in both directions, and keeps as much of that change as saves the most bytes.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import RuledOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.rules.assignment import Assignment, complete, splits_in
from shardir.dialects.rules.rule import Factors, factors_in
from shardir.passes.sharding.assignment_search import other_ways
from shardir.passes.sharding.changes import Changes, Decisions, Judge
from shardir.passes.sharding.splits import merge
from shardir.support.caches import shape_cache

_MAX_SPREAD = 128
"""The most ops that one try changes."""
_MAX_STEPS = 4096
"""The most changes that are tried in one function, which bounds the time for a large one."""


class Spreading:
    """Improves the `decisions` of the sweeps."""

    def __init__(self, decisions: Decisions, *, in_model: bool) -> None:
        self.decisions = decisions
        self.judge = Judge(decisions, in_model=in_model)

    def improve(self, values: Sequence[SSAValue]) -> None:
        """Tries changes around each of `values` that must travel, for as long as one helps.

        A function that only reduces what its written layouts make partial is left as it is.
        """
        if all(map(self.judge.is_written_reduction, filter(self.judge.bytes_for, values))):
            return
        while self._try_all(self._other_layouts(values)):
            pass
        is_one_op = len({op for value in values for op in _ops_at(value)}) < 2
        if self.judge.in_model or is_one_op or not any(map(self.judge.bytes_for, values)):
            return
        self._try_all([self._all_one_way(backwards=False), self._all_one_way(backwards=True)])
        while self._try_all(chain(self._other_layouts(values), self._other_ways(values))):
            pass

    def _try_all(self, tries: Iterable[Changes]) -> bool:
        """Returns whether any of the tries has helped, and there is time for more."""
        has_helped = False
        for changes in tries:
            if self.judge.steps > _MAX_STEPS:
                return False
            has_helped |= self.judge.keep_best(changes)
        return has_helped

    def _other_layouts(self, values: Iterable[SSAValue]) -> Iterator[Changes]:
        """Yields a try for the layout that each value has, and for each that it goes to."""
        for value in filter(self.judge.bytes_for, values):
            for layout in sorted(self._near(value), key=repr):
                yield self._spread([(value, layout)], set())

    def _other_ways(self, values: Iterable[SSAValue]) -> Iterator[Changes]:
        """Yields a try for each other way to run an op that makes or reads one of the values."""
        travelling = filter(self.judge.bytes_for, values)
        ops = dict.fromkeys(op for value in travelling for op in _ops_at(value))
        for op in filter(self.judge.may_change, ops):
            near = tuple(map(self._near, (*op.tensors, *op.results)))
            for way in other_ways(self.decisions.assignments[op], near):
                if self.judge.allows(op, way):
                    yield self._spread_from(op, way)

    def _all_one_way(self, *, backwards: bool) -> Changes:
        """Yields every op split as its operands are, or going `backwards` as its result is read."""
        ops = self.decisions.block.ops
        for op in reversed(ops) if backwards else ops:
            if not isinstance(op, RuledOp) or not self.judge.may_change(op):
                continue
            if backwards:
                known = zip(op.rule.results, self.judge.reads(op.results[0])[-1:], strict=False)
            else:
                known = zip(op.rule.operands, map(self.decisions.layout, op.tensors), strict=True)
            current = self.decisions.assignments[op]
            splits = merge((splits_in(op.rule, *tensor) for tensor in known), dict(current.at))
            new = replace(current, splits=complete(op.rule, splits), carried=())
            if self.judge.allows(op, new):
                yield op, new

    def _spread_from(self, op: RuledOp, way: Assignment) -> Changes:
        wanted = self._changed_layouts(op, way)
        yield op, way
        yield from self._spread(wanted, {op})

    def _spread(
        self, wanted: Iterable[tuple[SSAValue, Layout]], changed: set[Operation]
    ) -> Changes:
        """Yields new assignments that suit the `wanted` layouts, from the nearest op outwards."""
        pending = deque(wanted)
        while pending and len(changed) < _MAX_SPREAD:
            value, layout = pending.popleft()
            for op in _ops_at(value):
                if op not in changed and (new := self._suiting(op, value, layout)):
                    pending += self._changed_layouts(op, new)
                    changed.add(op)
                    yield op, new

    def _suiting(self, op: RuledOp, value: SSAValue, layout: Layout) -> Assignment | None:
        """Returns another way to run an op, in which it makes or reads `value` split as `layout`."""
        if not self.judge.may_change(op):
            return None
        factors = (*op.rule.operands, *op.rule.results)[[*op.tensors, *op.results].index(value)]
        new = _with_splits_of(self.decisions.assignments[op], factors, layout)
        return new if self.judge.allows(op, new) else None

    def _changed_layouts(self, op: RuledOp, new: Assignment) -> list[tuple[SSAValue, Layout]]:
        old = self.decisions.assignments[op]
        layouts = zip(
            (*op.tensors, *op.results),
            (*old.operands, *old.results),
            (*new.operands, *new.results),
            strict=True,
        )
        return [(value, after) for value, before, after in layouts if before != after]

    def _near(self, value: SSAValue) -> frozenset[Layout]:
        return frozenset((self.decisions.layout(value), *self.judge.reads(value)))


@shape_cache
def _with_splits_of(current: Assignment, factors: Factors, layout: Layout) -> Assignment:
    """Returns `current` with one tensor's `factors` split as in `layout`, and no sum carried."""
    own = factors_in(factors)
    others = {factor: dim for factor, dim in enumerate(current.splits) if factor not in own}
    splits = merge([splits_in(current.rule, factors, layout), others], banned=dict(current.at))
    return replace(current, splits=complete(current.rule, splits), carried=())


def _ops_at(value: SSAValue) -> list[RuledOp]:
    """Returns the op that makes a value and those that read it, where they have rules."""
    ops = (value.owner, *(use.operation for use in value.uses))
    return [op for op in ops if isinstance(op, RuledOp)]
