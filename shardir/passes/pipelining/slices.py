"""Writes stages into the types: what lies on stage `s` gets the slice `@m[pp = s]` of the mesh."""

from collections.abc import Mapping, Sequence

from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.assertions import ASSERT
from shardir.dialects.aten.op import RuledOp
from shardir.dialects.builder import Builder, copy_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import is_tensor, layout_of, set_type, with_layout
from shardir.dialects.optim import UpdateOp
from shardir.passes.dataflow import consumers
from shardir.passes.pipelining.placement import uses_shared_generator
from shardir.passes.sharding.assignments import fit

_RankCopies = dict[tuple[SSAValue, int], SSAValue]
"""For a value that several ranks compute, the copy on each rank but the first."""


def put_states_on_stages(
    states: Mapping[str, StateOp], stages: Mapping[str, int | None], axis: Axis
) -> None:
    """Gives each state the slice of its stage, or leaves it on all if that is None.

    A state that is pinned or already lies on a stage stays where it is, and its optimizer state
    joins it.
    """
    ranks = {name: _rank_of(layout_of(state.type), axis) for name, state in states.items()}
    fixed = {
        name: rank for name, rank in ranks.items() if rank is not None or states[name].is_pinned
    }
    for name, state in states.items():
        stage = fixed.get(state.of or name, stages[name])
        if name not in fixed and stage is not None:
            state.type = with_layout(state.type, _on(layout_of(state.type), axis, stage))


def put_ops_on_stages(
    ops: Sequence[Operation],
    stages: Mapping[Operation, set[int]],
    states: Mapping[str, StateOp],
    axis: Axis,
) -> None:
    """Gives each op's results the slice of its stage, with copies if it has several stages.

    `stages` has the forward and backward ops. The update's ops follow their operands, except
    that an assertion stays on all stages.
    """
    copies: _RankCopies = {}
    for op in ops:
        if isinstance(op, LoadOp):
            set_type(op.results[0], states[op.symbol].type)
        elif op in stages and not uses_shared_generator(op):
            _put_on_ranks(op, sorted({stage % axis.size for stage in stages[op]}), axis, copies)
        elif op not in stages and op.results and op.name != ASSERT:
            _follow_operands(op, axis)


def _put_on_ranks(op: Operation, ranks: Sequence[int], axis: Axis, copies: _RankCopies) -> None:
    """Puts `op` on the first of `ranks`, and a copy on each of the others."""
    first, *others = ranks
    for rank in reversed(others):
        copy = copy_of(op)
        _put_on_rank(copy, rank, axis, copies)
        Builder(op).insert(copy)
        for result, copied in zip(op.results, copy.results, strict=True):
            copies[result, rank] = copied
    _put_on_rank(op, first, axis, copies)


def _put_on_rank(op: Operation, rank: int, axis: Axis, copies: _RankCopies) -> None:
    op.operands = [copies.get((operand, rank), operand) for operand in op.operands]
    for result in op.results:
        set_type(result, with_layout(result, _on(layout_of(result), axis, rank)))


def _follow_operands(op: Operation, axis: Axis) -> None:
    """Puts an op on the stage that has its operands, or on all stages if they lie on several.

    In that case a linear op stays a partial sum over the stages, so that one all-reduce serves the
    gradient norm.
    """
    deciding = [op.parameter] if isinstance(op, UpdateOp) else op.operands
    operands = [layout_of(operand) for operand in deciding if is_tensor(operand)]
    places = (_rank_of(layout, axis) for layout in operands)
    ranks = {rank for rank in places if rank is not None}
    results = [layout_of(result) for result in op.results]
    if len(ranks) > 1 or any(axis in layout.partial for layout in operands):
        results = _as_partial_sums(op, operands, results, axis) or results
    elif ranks:
        results = [_on(layout, axis, min(ranks)) for layout in results]
    for result, layout in zip(op.results, results, strict=True):
        set_type(result, with_layout(result, layout))


def _as_partial_sums(
    op: Operation, operands: Sequence[Layout], results: Sequence[Layout], axis: Axis
) -> list[Layout] | None:
    """Returns `results` as partial sums over `axis`, if the op's rule admits that.

    What the step returns must be reduced, so there it gives None too.
    """
    is_returned = any(isinstance(user, ReturnOp) for user in consumers(op))
    are_sums = all(layout.reduction == "sum" for layout in results)
    if not isinstance(op, RuledOp) or is_returned or not are_sums:
        return None
    partial = [layout.with_partial((*layout.partial, axis)) for layout in results]
    assignment = fit(op.rule, tuple(operands), tuple(partial))
    return partial if assignment and axis in dict(assignment.carried) else None


def _rank_of(layout: Layout, axis: Axis) -> int | None:
    return dict(layout.at).get(axis)


def _on(layout: Layout, axis: Axis, stage: int) -> Layout:
    return layout.on((dict(layout.at) | {axis: stage % axis.size}).items())
