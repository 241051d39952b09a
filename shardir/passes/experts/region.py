"""The ops that run on the sorted rows of one routing, and their rewriting."""

import math
from collections.abc import Mapping, Sequence

from xdsl.ir import Operation, SSAValue

from shardir.dialects.annotations import RAGGED
from shardir.dialects.aten.experts import ids_of, is_expert_op, weights_of
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.attributes import to_attr
from shardir.dialects.builder import Builder
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim, Factor
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.routing import CombineOp, DispatchOp, RouteOp
from shardir.dialects.dist.types import layout_of, set_type, tensor_of, tensor_type
from shardir.dialects.rules.assignment import Assignment
from shardir.dialects.rules.rule import factors_in
from shardir.dialects.sizes import estimate
from shardir.passes.dead_code import erase_dead_producers
from shardir.passes.sharding.choice import fit

_SHAPELESS = frozenset({"aten.slice", "aten.slice_backward", "aten.cat", "aten.sum"})
"""With the pointwise ops, those that the back end can run without knowing the number of rows."""


class ExpertRegion:
    """The expert ops that share their `ids`, with the ops that lead from one of them to another row by row."""

    def __init__(self, members: Sequence[AtenOp], positions: Mapping[Operation, int]) -> None:
        self.ids = ids_of(members[0])
        self.ops = sorted({*members, *_between(members)}, key=positions.__getitem__)
        self.ways = {op: _assignment(op) for op in self.ops}
        """How each op would run on rows in the order of the tokens."""
        self.experts = _expert_dim(members)
        self.rows = self._rows(members)
        self.slot_axes = tuple(axis for axis in algebra.axes_of(self.rows) if axis not in algebra.axes_of(self.experts))
        self.sorted_rows = algebra.join([self.experts, self._slots()])
        self.sorted: dict[tuple[SSAValue, Layout], SSAValue] = {}
        """Each value of the tokens' order in its sorted forms."""

    def _rows(self, members: Sequence[AtenOp]) -> Dim:
        """The split of the rows that are sent. Ranks that hold different experts must hold different rows."""
        ways = [self.ways[op] for op in members]
        splits = ((factor, dim, way.rule.names["row"]) for way in ways for factor, dim in enumerate(way.splits))
        features = {axis for factor, dim, row in splits if factor != row for axis in algebra.axes_of(dim)}
        rows = algebra.without(ways[0].splits[ways[0].rule.names["row"]], frozenset(features))
        missing = tuple(axis for axis in algebra.axes_of(self.experts) if axis not in algebra.axes_of(rows))
        return algebra.subdivisions(rows, missing)[-1] if missing else rows

    def _slots(self) -> Dim:
        """An expert's rows under an even routing. No rank may seem to have none, or one that would broadcast."""
        ranks = math.prod(axis.size for axis in self.slot_axes)
        each = math.ceil(estimate(algebra.size_of(self.rows)) / (algebra.size_of(self.experts) * ranks))
        return (Factor(ranks * max(each, 2), self.slot_axes),)

    def dispatch(self) -> list[SSAValue]:
        """Rewrites the ops, and returns those of their results that are stacks of experts."""
        mesh, count = layout_of(self.ids).mesh, algebra.size_of(self.experts)
        layouts = Layout.of(mesh, [self.rows]), Layout.of(mesh, [self.sorted_rows])
        types = [tensor_type(layout.shape, "i64", layout) for layout in layouts]
        first = self.ops[0]
        self.route, own_ids = Builder(first).insert(RouteOp.build([self.ids], types, experts=count)).results
        self.sorted[self.ids, layouts[1]] = own_ids
        combined = [value for op in self.ops for value in self._rewrite(op)]
        erase_dead_producers(value.owner for value in combined)
        return [op.results[0] for op in self.ops if not RAGGED.is_on(op)]

    def _rewrite(self, op: AtenOp) -> list[SSAValue]:
        """Makes an op take and give sorted rows. Its users get them back in order, and these values are returned."""
        rule, way = op.rule, self.ways[op]
        row = rule.names["row"] if is_expert_op(op) else rule.results[0][0][0]
        for index, (dims, layout) in enumerate(zip(rule.operands, way.operands, strict=True)):
            if row in factors_in(dims):
                op.operands[index] = self._sorted(op.operands[index], self._with_first(layout, self.sorted_rows), op)
        if is_expert_op(op):
            op.attributes["sorted"] = to_attr(True)
        if row not in factors_in(rule.results[0]):
            stack = self._with_first(way.results[0].without(algebra.axes_of(way.splits[row])), self.experts)
            _retype(op.results[0], stack.with_partial((*stack.partial, *self.slot_axes)))
            return []
        RAGGED.set(op, True)
        return [self._combine(result, layout) for result, layout in zip(op.results, way.results, strict=True)]

    def _sorted(self, value: SSAValue, layout: Layout, user: AtenOp) -> SSAValue:
        if (value, layout) not in self.sorted:
            types = [tensor_type(layout.shape, tensor_of(value).dtype, layout)]
            dispatch = DispatchOp.build([value, self.route], types, experts=algebra.size_of(self.experts))
            self.sorted[value, layout] = Builder(user).insert(dispatch).result
        return self.sorted[value, layout]

    def _combine(self, result: SSAValue, layout: Layout) -> SSAValue:
        plain, uses = self._with_first(layout, self.rows), list(result.uses)
        _retype(result, self._with_first(layout, self.sorted_rows))
        types = [tensor_type(plain.shape, tensor_of(result).dtype, plain)]
        combine = CombineOp.build([result, self.route], types, experts=algebra.size_of(self.experts))
        Builder.after(result).insert(combine)
        for use in uses:
            use.operation.operands[use.index] = combine.result
        self.sorted[combine.result, layout_of(result)] = result
        return combine.result

    def _with_first(self, layout: Layout, dim: Dim) -> Layout:
        """`layout` with another dim 0, and without the rows' axes anywhere else."""
        rest = layout.without(algebra.axes_of(self.rows))
        return rest.with_dims((dim, *rest.dims[1:]))


def _between(members: Sequence[AtenOp]) -> set[AtenOp]:
    """The row-wise ops that both follow from one of `members` and lead to one."""
    following, pending = set[AtenOp](), [op for op in members if op.rule.results[0][0] == (op.rule.names["row"],)]
    while pending:
        for use in (use for result in pending.pop().results for use in result.uses):
            if isinstance(op := use.operation, AtenOp) and op not in following and _is_row_wise(op, use.index):
                following.add(op)
                pending.append(op)
    found, pending = set[AtenOp](), list(members)
    while pending:
        for op in (operand.owner for operand in pending.pop().operands):
            if isinstance(op, AtenOp) and op in following and op not in found:
                found.add(op)
                pending.append(op)
    return found


def _is_row_wise(op: AtenOp, operand: int) -> bool:
    """Whether dim 0 of an operand is dim 0 of every result, and is nowhere else."""
    if op.is_random or not (op.name in _SHAPELESS or op.definition.rule.__module__.endswith(".pointwise")):
        return False
    rule = op.rule
    row = rule.operands[operand][0]
    if len(row) != 1 or row[0] in rule.whole or any(dims[:1] != (row,) for dims in rule.results):
        return False
    return all(row[0] not in factors_in(dims[1:] if dims[:1] == (row,) else dims) for dims in rule.operands)


def _expert_dim(members: Sequence[AtenOp]) -> Dim:
    """The experts are where the first weight that is split has them."""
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
