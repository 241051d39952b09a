"""Which parameters are stacks of experts, and their split over `ep`."""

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
    """The states that expert ops take their weights from, each with the dim that counts the experts."""
    ops = (op for op in body_ops(module) if isinstance(op, AtenOp) and is_expert_op(op))
    return dict(source for op in ops for weight in weights_of(op) for source in _sources(weight, 0))


def _sources(value: SSAValue, dim: int) -> Iterator[tuple[str, int]]:
    """Follows a dim back through the ops that prepare a weight, such as a cast or the sum with an adapter."""
    if not isinstance(value, OpResult):
        return
    op = value.op
    if isinstance(op, LoadOp):
        yield op.symbol, dim
    elif isinstance(op, AtenOp) and op.rule.whole.isdisjoint(factors := op.rule.results[value.index][dim]):
        for operand, dims in zip(op.operands, op.rule.operands, strict=True):
            if factors in dims:
                yield from _sources(operand, dims.index(factors))


def split_experts(module: ModuleOp, states: Iterable[StateOp]) -> None:
    """Adds the expert axes to the layouts of those of `states` that are stacks of experts."""
    mesh = mesh_of(module)
    if mesh.size_for(AxisRole.EXPERT) == 1:
        return
    stacks = stacked_experts(module)
    for state in (state for state in states if state.symbol in stacks):
        layout = state.tensor.layout or Layout.replicated(mesh, state.tensor.shape)
        state.type = with_layout(state.type, _split(layout, stacks[state.symbol]))
        state.why = "; ".join(filter(None, ["split by expert", state.why]))


def as_dispatched(rule: Rule, operands: Layouts, results: Layouts) -> tuple[Layouts, Layouts]:
    """An expert op's layouts with its stacks as `dispatch-tokens` will leave them: split over `ep`, and not moved."""

    def placed(dims: Factors, layout: Layout) -> Layout:
        if dims[0] != (rule.names["expert"],):
            return layout
        return _split(layout.with_partial(a for a in layout.partial if not a.has_role(AxisRole.EXPERT)), 0)

    return tuple(map(placed, rule.operands, operands)), tuple(map(placed, rule.results, results))


def _split(layout: Layout, index: int) -> Layout:
    axes = tuple(axis for axis in layout.replica_axes if axis.has_role(AxisRole.EXPERT))
    dim = algebra.subdivisions(layout.dims[index], axes)[0]
    return layout.with_dims((*layout.dims[:index], dim, *layout.dims[index + 1 :]))
