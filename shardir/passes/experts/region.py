"""Rewrites the ops of one routing to run on rows that are sorted by expert.

A sorted tensor is ragged: how many rows an expert gets is known only at run time. Its type gives
the sizes of an even routing, as `experts x slots`.
"""

import math
from collections.abc import Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from shardir.dialects.annotations import RAGGED
from shardir.dialects.aten.experts import ids_of, is_expert_op, weights_of
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.attributes import to_attr
from shardir.dialects.builder import Builder
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Axes, Dim, Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.routing import CombineOp, DispatchOp, RouteOp
from shardir.dialects.dist.types import layout_of, set_type, tensor_of, tensor_type
from shardir.dialects.rules.assignment import Assignment
from shardir.dialects.rules.rule import factors_in
from shardir.dialects.sizes import estimate
from shardir.passes.dataflow import producers
from shardir.passes.dead_code import erase_dead_producers
from shardir.passes.sharding.assignments import fit

_SHAPELESS = frozenset({"aten.slice", "aten.slice_backward", "aten.cat", "aten.sum"})
"""With the pointwise ops, those that the back end can run without knowing the number of rows."""


class ExpertRegion:
    """The expert ops that share their `ids`, and the row-wise ops between them.

    `positions` has each op's index in the block.
    """

    def __init__(self, members: Sequence[AtenOp], positions: Mapping[Operation, int]) -> None:
        self.ids = ids_of(members[0])
        self.ops = sorted({*members, *_between(members)}, key=positions.__getitem__)
        self.assignments = {op: _assignment(op) for op in self.ops}
        """How each op would run on rows in the order of the tokens."""
        self.experts = _expert_dim(members)
        self.rows = self._rows(members)
        self.slot_axes = _axes_beyond(self.rows, self.experts)
        """The axes that split the rows but not the experts, whose ranks share an expert's rows."""
        self.sorted_rows = algebra.join([self.experts, self._slots()])
        self.sorted: dict[tuple[SSAValue, Layout], SSAValue] = {}
        """Each value of the tokens' order in its sorted forms."""

    def _rows(self, members: Sequence[AtenOp]) -> Dim:
        """Returns how the rows are split before they are sent.

        Ranks that hold different experts must hold different rows.
        """
        assignments = [self.assignments[op] for op in members]
        feature_axes = frozenset(
            axis
            for assignment in assignments
            for factor, dim in enumerate(assignment.splits)
            if factor != assignment.rule.names["row"]
            for axis in algebra.axes_of(dim)
        )
        first = assignments[0]
        rows = algebra.without(first.splits[first.rule.names["row"]], feature_axes)
        missing = _axes_beyond(self.experts, rows)
        return algebra.subdivisions(rows, missing)[-1] if missing else rows

    def _slots(self) -> Dim:
        """Returns the dim of one expert's rows under an even routing."""
        ranks = math.prod(axis.size for axis in self.slot_axes)
        rows = estimate(algebra.size_of(self.rows))
        each = math.ceil(rows / (algebra.size_of(self.experts) * ranks))
        # No rank may seem to have no row, or a single one, which would broadcast.
        return (Factor(ranks * max(each, 2), self.slot_axes),)

    def dispatch(self) -> list[SSAValue]:
        """Rewrites the ops, and returns those of their results that are stacks of experts."""
        mesh = layout_of(self.ids).mesh
        count = algebra.size_of(self.experts)
        layouts = Layout.of(mesh, [self.rows]), Layout.of(mesh, [self.sorted_rows])
        types = [tensor_type(layout.shape, "i64", layout) for layout in layouts]
        route = RouteOp.build([self.ids], types, experts=count)
        self.route, own_ids = Builder(self.ops[0]).insert(route).results
        self.sorted[self.ids, layouts[1]] = own_ids
        combined = [value for op in self.ops for value in self._rewrite(op)]
        erase_dead_producers(value.owner for value in combined)
        return [op.results[0] for op in self.ops if not RAGGED.is_on(op)]

    def _rewrite(self, op: AtenOp) -> list[SSAValue]:
        """Makes an op take and give sorted rows, and returns what its users read instead."""
        rule = op.rule
        assignment = self.assignments[op]
        row = rule.names["row"] if is_expert_op(op) else rule.results[0][0][0]
        for index, layout in enumerate(assignment.operands):
            if row in factors_in(rule.operands[index]):
                sorted_layout = self._with_first(layout, self.sorted_rows)
                op.operands[index] = self._sorted(op.operands[index], sorted_layout, op)
        if is_expert_op(op):
            op.attributes["sorted"] = to_attr(True)
        if row not in factors_in(rule.results[0]):
            # It sums over the rows, as a gradient does. Only ranks that share experts add up.
            unsplit = assignment.results[0].without(algebra.axes_of(assignment.splits[row]))
            stack = self._with_first(unsplit, self.experts)
            _retype(op.results[0], stack.with_partial((*stack.partial, *self.slot_axes)))
            return []
        RAGGED.set(op, True)
        return list(map(self._combine, op.results, assignment.results))

    def _sorted(self, value: SSAValue, layout: Layout, user: AtenOp) -> SSAValue:
        """Returns a value's rows sorted by expert, dispatching them before `user` if needed."""
        if (value, layout) not in self.sorted:
            types = [tensor_type(layout.shape, tensor_of(value).dtype, layout)]
            count = algebra.size_of(self.experts)
            dispatch = DispatchOp.build([value, self.route], types, experts=count)
            self.sorted[value, layout] = Builder(user).insert(dispatch).result
        return self.sorted[value, layout]

    def _combine(self, result: SSAValue, layout: Layout) -> SSAValue:
        """Makes a result sorted, and gives its users a copy in the tokens' order.

        A user within the region will read the sorted result again, so copies that only they use
        die.
        """
        plain = self._with_first(layout, self.rows)
        uses = list(result.uses)
        _retype(result, self._with_first(layout, self.sorted_rows))
        types = [tensor_type(plain.shape, tensor_of(result).dtype, plain)]
        count = algebra.size_of(self.experts)
        combine = CombineOp.build([result, self.route], types, experts=count)
        Builder.after(result).insert(combine)
        for use in uses:
            use.operation.operands[use.index] = combine.result
        self.sorted[combine.result, layout_of(result)] = result
        return combine.result

    def _with_first(self, layout: Layout, dim: Dim) -> Layout:
        """Returns `layout` with another dim 0, and without the rows' axes anywhere else."""
        rest = layout.without(algebra.axes_of(self.rows))
        return rest.with_dims((dim, *rest.dims[1:]))


def _axes_beyond(dim: Dim, other: Dim) -> Axes:
    """Returns the axes that split `dim` but not `other`."""
    return tuple(axis for axis in algebra.axes_of(dim) if axis not in algebra.axes_of(other))


def _between(members: Sequence[AtenOp]) -> set[AtenOp]:
    """Returns the row-wise ops that both follow from one of `members` and lead to one."""
    following = _following(members)
    found: set[AtenOp] = set()
    pending = list(members)
    while pending:
        for op in producers(pending.pop()):
            if isinstance(op, AtenOp) and op in following and op not in found:
                found.add(op)
                pending.append(op)
    return found


def _following(members: Sequence[AtenOp]) -> set[AtenOp]:
    """Returns the ops that go on row by row from the rows that `members` give."""
    found: set[AtenOp] = set()
    pending = [op for op in members if op.rule.results[0][0] == (op.rule.names["row"],)]
    while pending:
        uses = [use for result in pending.pop().results for use in result.uses]
        for use in uses:
            op = use.operation
            if isinstance(op, AtenOp) and op not in found and _is_row_wise(op, use.index):
                found.add(op)
                pending.append(op)
    return found


def _is_row_wise(op: AtenOp, operand: int) -> bool:
    """Returns whether dim 0 of an operand is dim 0 of every result, and is nowhere else."""
    if op.is_random or not (op.name in _SHAPELESS or op.is_pointwise):
        return False
    rule = op.rule
    row = rule.operands[operand][0]
    if len(row) != 1 or row[0] in rule.whole or any(dims[:1] != (row,) for dims in rule.results):
        return False
    other_dims = (dims[1:] if dims[:1] == (row,) else dims for dims in rule.operands)
    return all(row[0] not in factors_in(dims) for dims in other_dims)


def _expert_dim(members: Sequence[AtenOp]) -> Dim:
    """Returns how the experts are split: as in the first weight that splits them."""
    rule = members[0].rule
    dims = (layout_of(weight).dims[0] for op in members for weight in weights_of(op))
    return next(filter(algebra.axes_of, dims), algebra.whole(rule.sizes[rule.names["expert"]]))


def _assignment(op: AtenOp) -> Assignment:
    found = fit(op.rule, tuple(map(layout_of, op.operands)), tuple(map(layout_of, op.results)))
    if found is None:
        raise error_at(op, f"{op.name} cannot give its results' layouts; run propagate first")
    return found


def _retype(value: SSAValue, layout: Layout) -> None:
    set_type(value, tensor_type(layout.shape, tensor_of(value).dtype, layout))
