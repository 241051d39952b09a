"""The way to run one op that sends the fewest bytes, once its operands and its users are known.

`assignments.choose` must guess, since it decides an op before its users. Here the cost is exact, so
this is a search, which `assignment_search.py` carries out.
"""

import operator
from collections.abc import Sequence

from xdsl.ir import SSAValue

from shardir.dialects.annotations import SITE
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.types import ITEM_SIZES, Tensor, tensor_of
from shardir.dialects.rules.assignment import Assignment
from shardir.dialects.rules.rule import Rule
from shardir.passes.resharding import traffic
from shardir.passes.sharding.assignment_search import OperandCopies, ResultGoal, improve
from shardir.passes.sharding.assignments import OperandInfo, choose
from shardir.support.caches import shape_cache


@shape_cache
def cheapest_assignment(
    rule: Rule, operands: tuple[Tensor, ...], results: tuple[Tensor, ...]
) -> Assignment:
    """Returns the cheapest way to run an op on its own, with reshards before and after it.

    Every operand has a layout. A result has the one that it must end in, or None if any will do
    that is not partial. The op runs as its operands lie unless another way sends fewer bytes.
    """
    layouts = [tensor.layout for tensor in operands if tensor.layout]
    wanted = tuple(tensor.layout for tensor in results)
    mesh = next(layout.mesh for layout in (*layouts, *wanted) if layout)
    infos = tuple(OperandInfo(layout, layout.with_partial(())) for layout in layouts)
    start = choose(rule, mesh, infos, wanted, False)
    copies = tuple(
        OperandCopies(index, ITEM_SIZES[operands[index].dtype], frozenset([layout]))
        for index, layout in enumerate(layouts)
    )
    goals = tuple(ResultGoal(ITEM_SIZES[tensor.dtype], tensor.layout) for tensor in results)
    return improve(start, copies, goals, False)


def improve_op(
    op: AtenOp,
    start: Assignment,
    copies: Sequence[frozenset[Layout]],
    targets: Sequence[Layout | None],
    in_model: bool,
) -> Assignment:
    """Returns the cheapest way to run an op of a program: `start`, unless another sends less.

    `copies` are the layouts in which each operand is there at no cost to this op, and `targets`
    those that the results must end in. A model's plan weighs more than bytes, so `in_model` the
    batch stays split as it is, and no collective is added.
    """
    if op.is_random or SITE.is_on(op):
        return start  # its random values depend on its layout, and another op may repeat them
    tensors = op.tensors
    operands = tuple(
        OperandCopies(tensors.index(value), _item_size(value), layouts)
        for value, layouts in zip(tensors, copies, strict=True)
    )
    goals = tuple(
        ResultGoal(_item_size(value), layout)
        for value, layout in zip(op.results, targets, strict=True)
    )
    return improve(start, operands, goals, in_model)


def bytes_sent(
    op: AtenOp, operands: Sequence[OperandInfo], way: Assignment, targets: Sequence[Layout | None]
) -> int:
    """Returns what a busy rank sends to run an op in one way, and to bring it to `targets`."""
    before = (
        0 if needed in operand.copies else traffic(operand.layout, needed)
        for operand, needed in zip(operands, way.operands, strict=True)
    )
    after = (
        traffic(given, target or given) for given, target in zip(way.results, targets, strict=True)
    )
    item_sizes = map(_item_size, (*op.operands, *op.results))
    return sum(map(operator.mul, (*before, *after), item_sizes))


def expansion_sends_less(
    direct: Assignment, operands: Sequence[OperandInfo], target: Layout | None
) -> bool:
    """Returns whether an op such as softmax sends less as its expansion than when run `direct`.

    The expansion leaves the operand split as it is. An op with several operands is always expanded.
    """
    if len(operands) > 1:
        return True
    result = direct.results[0]
    sent_directly = traffic(operands[0].layout, direct.operands[0])
    sent_directly += traffic(result, target or result.with_partial(()))
    return _traffic_of_expansion(direct.rule, operands[0], target) < sent_directly


def _traffic_of_expansion(rule: Rule, operand: OperandInfo, target: Layout | None) -> int:
    """Estimates what an expansion sends, as if it all-reduced two statistics for each row."""
    reduced = operand.reduced
    dims = zip(reduced.dims, rule.operands[0], strict=True)
    row_dims = [dim for dim, factors in dims if rule.whole.isdisjoint(factors)]
    per_row = Layout.of(reduced.mesh, row_dims)
    within_rows = (axis for axis in reduced.split_axes if axis not in per_row.split_axes)
    statistic = per_row.with_partial(within_rows)
    sent = traffic(operand.layout, reduced) + 2 * traffic(statistic, per_row)
    if target and target.shape == reduced.shape:
        return sent + traffic(reduced, target)
    if target and target.shape == per_row.shape:
        return sent + traffic(per_row, target)
    return sent


def _item_size(value: SSAValue) -> int:
    return ITEM_SIZES[tensor_of(value).dtype]
