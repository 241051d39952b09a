"""Drops a reduction whose result would only become a term of a later one.

Take a row-wise layer with an adapter, `x W + x A B`. Both `x W` and `x A` are partial sums. The
sweeps reduce `x A` at once, since it is narrow. But it then joins `x W`, which is reduced anyway.
"""

from dataclasses import replace

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis
from shardir.dialects.optim import GradientMarker
from shardir.dialects.rules.assignment import Assignment
from shardir.passes.sharding.changes import Decisions
from shardir.passes.sharding.splits import axes_in


def share_reductions(decided: Decisions) -> None:
    """Lets each such sum stay partial up to the later reduction."""
    for op, assignment in list(decided.assignments.items()):
        for value, layout in zip(op.results, assignment.results, strict=True):
            axes = layout.partial if layout.reduction == "sum" else ()
            for axis in axes:
                if not axis.splits_batch and not axis.is_microbatch:
                    for user, carrying in _Path(decided, axis).carriers_of(value, layout).items():
                        decided.assign(user, carrying)


class _Path:
    """Follows one partial sum through the linear ops that read it reduced."""

    def __init__(self, decided: Decisions, axis: Axis) -> None:
        self._decided = decided
        self._axis = axis
        self._carrying: dict[Operation, Assignment] = {}
        self._joined = 0
        """The elements of the later reductions."""
        self._gradients = 0
        """The elements of the weights' gradients that would turn partial."""

    def carriers_of(self, value: SSAValue, layout: Layout) -> dict[Operation, Assignment]:
        """Returns the ops' new assignments, or none unless every use can do without the reduction.

        A weight's gradient can, since its reduction shares a bucket and holds up no op. That does
        send more, so such gradients must be no larger than the sums that the value joins.
        """
        pays = self._can_stay_partial(value, layout) and self._gradients <= self._joined
        return self._carrying if pays else {}

    def _can_stay_partial(self, value: SSAValue, layout: Layout) -> bool:
        return all(self._takes_partial(use.operation, value, layout) for use in value.uses)

    def _takes_partial(self, op: Operation, value: SSAValue, layout: Layout) -> bool:
        if isinstance(op, GradientMarker):
            self._gradients += layout.largest_shard
            return value is op.gradient
        current = self._decided.assignments.get(op)
        if current is None or not isinstance(op, AtenOp) or op in self._carrying:
            return False
        group = frozenset(index for index, each in enumerate(op.tensors) if each is value)
        if all(self._axis in current.operands[index].partial for index in group):
            self._joined += layout.largest_shard
            return True
        if group not in current.rule.linear or op.is_random or self._axis in _axes_used(current):
            return False
        carried = tuple(sorted((*current.carried, (self._axis, group))))
        carrying = self._carrying[op] = replace(current, carried=carried)
        return all(map(self._can_stay_partial, op.results, carrying.results))


def _axes_used(assignment: Assignment) -> set[Axis]:
    splitting = axes_in(dict(enumerate(assignment.splits)))
    return {*splitting, *dict(assignment.carried), *dict(assignment.at)}
