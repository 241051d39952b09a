"""Working out the layouts of a new op's results from those of its operands."""

from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.dims import Dim
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import error_at
from shardir.dialects.rules.assignment import Assignment, complete, describe, splits_in
from shardir.dialects.rules.op import RuledOp


def result_layouts(op: RuledOp, operands: tuple[Layout, ...]) -> tuple[Layout, ...]:
    """Returns the layouts that `op` gives if it runs on `operands` with no communication.

    Raises if its rule does not admit them.
    """
    assignment = _nearest_assignment(op, operands)
    if assignment.operands != operands:
        advice = f"reshard them, for example to {describe(assignment.operands)}"
        if op.name == "aten.to" and operands[0].partial:
            advice += ", or if each term is meant to be rounded, cast with lossy=True"
        raise error_at(op, f"{op.name} cannot run on {describe(operands)}; {advice}")
    return assignment.results


def _nearest_assignment(op: RuledOp, operands: tuple[Layout, ...]) -> Assignment:
    """Returns a way to run `op` that keeps the operands' partial sums and splits, where it can."""
    rule = op.rule
    at = operands[0].at
    taken = {axis for axis, _ in at}
    carried = []
    for axis in sorted({axis for layout in operands for axis in layout.partial} - taken):
        group = frozenset(i for i, layout in enumerate(operands) if axis in layout.partial)
        if group in rule.linear:
            carried.append((axis, group))
            taken.add(axis)
    splits: dict[int, Dim] = {}
    for factors, layout in zip(rule.operands, operands, strict=True):
        for factor, dim in splits_in(rule, factors, layout).items():
            if factor not in splits and taken.isdisjoint(algebra.axes_of(dim)):
                splits[factor] = dim
                taken.update(algebra.axes_of(dim))
    return Assignment(rule, operands[0].mesh, complete(rule, splits), tuple(carried), at)
