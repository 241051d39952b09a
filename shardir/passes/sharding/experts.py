"""Finding the parameters that are stacks of experts, and splitting them over `ep`."""

from collections.abc import Iterable, Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import OpResult, SSAValue

from shardir.dialects.aten.experts import is_expert_op, weights_of
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist import dims as algebra
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.declarations import StateOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import with_layout
from shardir.dialects.module import body_ops, mesh_of
from shardir.dialects.rules.rule import Factors, Rule

Layouts = tuple[Layout, ...]


def stacked_experts(module: ModuleOp) -> dict[str, int]:
    """Returns the states that hold experts' weights, each with the dim that counts the experts."""
    ops = (op for op in body_ops(module) if isinstance(op, AtenOp) and is_expert_op(op))
    weights = (weight for op in ops for weight in weights_of(op))
    return dict(found for weight in weights for found in _states_behind(weight, 0))


def _states_behind(value: SSAValue, dim: int) -> Iterator[tuple[str, int]]:
    """Yields the states that a dim of `value` comes from, each with its own dim.

    It looks through the ops that prepare a weight, such as a cast or the sum with an adapter.
    """
    if not isinstance(value, OpResult):
        return
    op = value.op
    if isinstance(op, LoadOp):
        yield op.symbol, dim
    elif isinstance(op, AtenOp):
        factors = op.rule.results[value.index][dim]
        if not op.rule.whole.isdisjoint(factors):
            return
        for operand, dims in zip(op.operands, op.rule.operands, strict=True):
            if factors in dims:
                yield from _states_behind(operand, dims.index(factors))


def split_experts(module: ModuleOp, states: Iterable[StateOp]) -> None:
    """Adds the expert axes to the layouts of those of `states` that are stacks of experts."""
    mesh = mesh_of(module)
    if mesh.size_for(AxisRole.EXPERT) == 1:
        return
    stacks = stacked_experts(module)
    for state in states:
        if state.symbol in stacks:
            layout = state.tensor.layout or Layout.replicated(mesh, state.tensor.shape)
            state.type = with_layout(state.type, _split_by_expert(layout, stacks[state.symbol]))
            state.why = f"split by expert; {state.why}" if state.why else "split by expert"


def as_dispatched(rule: Rule, operands: Layouts, results: Layouts) -> tuple[Layouts, Layouts]:
    """Returns an expert op's layouts as `dispatch-tokens` will leave them, for the planner.

    The stacks and their gradients are then split over `ep`, since tokens travel in their place.
    """

    def placed(dims: Factors, layout: Layout) -> Layout:
        is_stack = dims[0] == (rule.names["expert"],)
        if not is_stack:
            return layout
        partial = (axis for axis in layout.partial if not axis.has_role(AxisRole.EXPERT))
        return _split_by_expert(layout.with_partial(partial), 0)

    return tuple(map(placed, rule.operands, operands)), tuple(map(placed, rule.results, results))


def _split_by_expert(layout: Layout, index: int) -> Layout:
    axes = tuple(axis for axis in layout.replica_axes if axis.has_role(AxisRole.EXPERT))
    return layout.with_dim(index, algebra.subdivisions(layout.dims[index], axes)[0])
