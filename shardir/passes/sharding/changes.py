"""What a change to how one op runs costs, and whether it is allowed. `spreading.py` proposes them."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Protocol

from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from shardir.dialects.aten.maps import MapOp
from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.constrain import ConstrainOp
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import ITEM_SIZES, tensor_of
from shardir.dialects.rules.assignment import Assignment, assignment_of
from shardir.dialects.sizes import estimate
from shardir.passes.resharding import traffic
from shardir.passes.sharding.views import is_view
from shardir.support.caches import shape_cache

_WORK_PER_BYTE = 256
"""About how many multiplications a GPU does in the time that it takes to send one byte."""

Changes = Iterator[tuple[RuledOp, Assignment]]
"""New assignments for some ops. Each is worked out once those before it have been made."""


class Decisions(Protocol):
    """How each op of a function runs, as far as that is decided."""

    block: Block
    assignments: dict[Operation, Assignment]

    def layout(self, value: SSAValue) -> Layout: ...

    def needs_of(self, op: Operation, value: SSAValue) -> list[Layout]: ...

    def assign(self, op: Operation, assignment: Assignment) -> None: ...


class Judge:
    """Weighs changes to `decisions`.

    In a model only pointwise ops and views may change, since the plan stands for the rest.
    """

    def __init__(self, decisions: Decisions, *, in_model: bool) -> None:
        self.decisions = decisions
        self.in_model = in_model
        self.steps = 0
        """How many changes it has weighed."""

    def keep_best(self, changes: Changes) -> bool:
        """Makes the changes, and undoes all after the cheapest point. Returns whether any stay."""
        earlier: list[tuple[Operation, Assignment]] = []
        saved = most_saved = kept = 0
        for op, new in changes:
            old = self.decisions.assignments[op]
            earlier.append((op, old))
            tensors = dict.fromkeys((*op.tensors, *op.results))
            saved += sum(map(self.bytes_for, tensors)) - _added_work(op, old, new)
            self.decisions.assign(op, new)
            saved -= sum(map(self.bytes_for, tensors))
            if saved > most_saved:
                most_saved = saved
                kept = len(earlier)
        for op, old in earlier[kept:]:
            self.decisions.assign(op, old)
        self.steps += len(earlier)
        return kept > 0

    def bytes_for(self, value: SSAValue) -> int:
        """Returns what a busy rank sends so that all users of a value can read it."""
        elements = _traffic_to_all(self.decisions.layout(value), self.reads(value))
        return elements * ITEM_SIZES[tensor_of(value).dtype]

    def reads(self, value: SSAValue) -> tuple[Layout, ...]:
        """Returns the layouts in which a value is read, in the program's order."""
        users = sorted({use.operation for use in value.uses}, key=self._positions.__getitem__)
        return tuple(need for op in users for need in self.decisions.needs_of(op, value))

    def is_written_reduction(self, value: SSAValue) -> bool:
        """Returns whether a value is partial only because of how its op's operands lie."""
        op = value.owner
        return (
            op in self.decisions.assignments
            and isinstance(op, RuledOp)
            and self._reduces_as_written(op)
        )

    def may_change(self, op: RuledOp) -> bool:
        if op not in self.decisions.assignments:
            return False
        if self._reduces_as_written(op) and not self._may_read_a_copy(op):
            return False
        if isinstance(op, ConstrainOp):
            return True
        if not isinstance(op, AtenOp) or isinstance(op, MapOp) or op.is_random:
            return False
        return not self.in_model or op.is_pointwise or is_view(op)

    def allows(self, op: RuledOp, new: Assignment) -> bool:
        """Returns whether an op may run in a new way. In a model, no fewer ranks may share it."""
        old = self.decisions.assignments[op]
        if new == old or not _is_sound(old, new):
            return False
        if isinstance(op, ConstrainOp):
            return not new.carried and op.constraint_on(new.mesh).admits(*new.results)
        return not self.in_model or is_view(op) or _ranks_at_work(new) >= _ranks_at_work(old)

    def _reduces_as_written(self, op: RuledOp) -> bool:
        """Returns whether an op takes its operands as they lie, and gives partial results.

        That is the parallelism that those layouts ask for.
        """
        current = self.decisions.assignments[op]
        if not any(result.partial for result in current.results):
            return False
        return self.in_model or all(map(self._lies_as, op.tensors, current.operands))

    def _may_read_a_copy(self, op: RuledOp) -> bool:
        """Returns whether an op only reduces a tensor that other ops may have gathered anyway."""
        return not self.in_model and len(op.tensors) == 1 and not op.tensors[0].has_one_use()

    def _lies_as(self, value: SSAValue, layout: Layout) -> bool:
        own = self.decisions.layout(value)
        is_open = isinstance(value, BlockArgument) and tensor_of(value).layout is None
        return own == layout or (is_open and own.contains(layout))

    @cached_property
    def _positions(self) -> dict[Operation, int]:
        return {op: position for position, op in enumerate(self.decisions.block.ops)}


@shape_cache
def _traffic_to_all(source: Layout, targets: tuple[Layout, ...]) -> int:
    """Returns the traffic to all `targets`, where each may come from one that was made before."""
    copies = [source]
    total = 0
    for target in targets:
        if not any(other != target and other.contains(target) for other in targets):
            total += min(traffic(copy, target) for copy in copies)
            copies.append(target)
    return total


@shape_cache
def _is_sound(old: Assignment, new: Assignment) -> bool:
    """Returns whether `new` keeps the microbatches, and can be read back from its layouts."""
    others = frozenset(old.mesh.process_axes)
    before, after = ([algebra.without(dim, others) for dim in way.splits] for way in (old, new))
    return before == after and assignment_of(new.rule, new.operands, new.results) is not None


def _added_work(op: RuledOp, old: Assignment, new: Assignment) -> int:
    """Returns the arithmetic that a change adds for a rank, as bytes that take as long to send."""
    work = 0 if is_view(op) else estimate(math.prod(old.rule.sizes))
    return max(work // _ranks_at_work(new) - work // _ranks_at_work(old), 0) // _WORK_PER_BYTE


def _ranks_at_work(assignment: Assignment) -> int:
    """Returns among how many ranks an op's work is shared."""
    return math.prod(axis.size for dim in assignment.splits for axis in algebra.axes_of(dim))
