"""Pipeline stages, as slices of the mesh."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.op import RuledOp
from shardir.dialects.builder import Builder
from shardir.dialects.compile_stage import record_of, update_record
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Axis
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import is_tensor, layout_of, set_type, with_layout
from shardir.dialects.module import mesh_of, refresh_signature, states_of, steps_of, values_of
from shardir.dialects.optim import UpdateOp
from shardir.dialects.settings import options_of, update_options
from shardir.errors import ShardirError
from shardir.passes.cost import cluster_of, op_seconds
from shardir.passes.pipelining.cuts import Cut, balance, named_cuts, pinned_cuts, possible_cuts
from shardir.passes.pipelining.placement import Placement, draws_on_every_rank
from shardir.passes.pipelining.schedules import STAGE_AXIS
from shardir.passes.sharding.choice import fit


@dataclass(frozen=True)
class Stages(ModulePass):
    """Puts each op and state on its stage's slice of the mesh, so that a crossing becomes a reshard.

    Needs every tensor to have a layout. `stages` names the modules that begin stages 1, 2, ...; without it the
    stages are balanced by cost. Stage `s` lies at `pp = s` modulo the axis. A parameter, its optimizer state and its
    update lie on the first stage that uses it. What depends on no parameter is computed on each stage that needs it.
    States that already lie on slices stay there, and without `stages` they decide the cuts. A step that already uses
    `pp` is left alone.
    """

    name = "stages"

    stages: tuple[str, ...] | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        names = update_options(op, stages=self.stages).stages
        axis = Axis(STAGE_AXIS, mesh_of(op).size_of(STAGE_AXIS))
        if names and axis.size == 1:
            raise ShardirError(f"stages needs a 'pp' axis of at least 2, but the mesh is {mesh_of(op)}")
        if axis.size == 1 or record_of(op).stage_starts is not None or not (names or states_of(op)):
            return
        for function in steps_of(op)[:1]:
            if not _uses(function, axis):
                _place(op, function, axis, names)


def _uses(function: FuncOp, axis: Axis) -> bool:
    layouts = {layout_of(value) for value in values_of(function) if not isinstance(value.owner, LoadOp)}
    return any(axis not in layout.replica_axes for layout in layouts)


def _place(module: ModuleOp, function: FuncOp, axis: Axis, names: Sequence[str] | None) -> None:
    states, ops = states_of(module), list(function.body.block.ops)
    if split := [name for name, state in states.items() if axis in layout_of(state.type).split_axes]:
        layout = layout_of(states[split[0]].type)
        raise ShardirError(f"{split[0]!r} is laid out as {layout}, but 'pp' holds stages; give that axis another name")
    placement = Placement(ops, states)
    if any(_rank_of(state, axis) is not None for state in states.values()) and not names:
        cuts = pinned_cuts(placement.forward, placement.weights, axis.size)
    else:
        cuts = _new_cuts(module, placement, axis.size, names)
    stages = placement.stages(cuts)
    _place_states(states, placement.state_stages(stages), axis)
    copies: dict[tuple[SSAValue, int], SSAValue] = {}
    for op in ops:
        if isinstance(op, LoadOp):
            set_type(op.results[0], states[op.symbol].type)
        elif op in stages and not draws_on_every_rank(op):
            _stamp(op, sorted({stage % axis.size for stage in stages[op]}), axis, copies)
        elif op not in stages and op.results:
            _follow_operands(op, axis)
    refresh_signature(function)
    update_record(module, stage_starts=tuple(cut.module for cut in cuts))


def _place_states(states: Mapping[str, StateOp], stages: Mapping[str, int | None], axis: Axis) -> None:
    """A state that is pinned or lies on a stage stays where it is, and the optimizer state of such a one joins it."""
    fixed = {name: _rank_of(state, axis) for name, state in states.items()}
    fixed = {name: rank for name, rank in fixed.items() if rank is not None or states[name].is_pinned}
    for name, state in states.items():
        stage = fixed.get(state.of or name, stages[name])
        if name not in fixed and stage is not None:
            state.type = with_layout(state.type, _on(layout_of(state.type), axis, stage))


def _rank_of(state: StateOp, axis: Axis) -> int | None:
    return dict(layout_of(state.type).at).get(axis)


def _new_cuts(module: ModuleOp, placement: Placement, ranks: int, names: Sequence[str] | None) -> list[Cut]:
    schedule = options_of(module).schedule
    if names is None:
        return _balanced_cuts(module, placement, ranks * (2 if schedule == "interleaved" else 1))
    cuts, count = named_cuts(placement.forward, names), len(names) + 1
    if count % ranks or (count > ranks and schedule == "1f1b"):
        raise ShardirError(
            f"stages names {len(names)} modules, which makes {count} stages, but pp = {ranks}; name {ranks - 1}, "
            f"or make a multiple of {ranks} stages with schedule='interleaved'"
        )
    if placement.floating.issuperset(placement.forward[: cuts[0].start]):
        raise ShardirError(
            f"stage 0 would be empty, since the model begins with {names[0]!r}; name stages 1, 2, ... only"
        )
    return cuts


def _balanced_cuts(module: ModuleOp, placement: Placement, count: int) -> list[Cut]:
    cuts, cluster = possible_cuts(placement.forward, placement.weights), cluster_of(module)
    if len(cuts) + 1 < count:
        raise ShardirError(
            f"the model cannot fill {count} stages: it has {len(cuts) + 1} part{'s' * bool(cuts)} with parameters; "
            "make pp smaller, or name finer cuts with stages="
        )
    seconds = [op_seconds(op, cluster) if isinstance(op, RuledOp) else 0.0 for op in placement.forward]
    bounds = itertools.pairwise([0, *(cut.start for cut in cuts), len(seconds)])
    return [cuts[part - 1] for part in balance([sum(seconds[start:end]) for start, end in bounds], count)]


def _on(layout: Layout, axis: Axis, stage: int) -> Layout:
    return layout.on((dict(layout.at) | {axis: stage % axis.size}).items())


def _stamp(op: Operation, ranks: Sequence[int], axis: Axis, copies: dict[tuple[SSAValue, int], SSAValue]) -> None:
    """Puts `op` on the first of `ranks`, and a copy on each of the others."""
    operands, types = list(op.operands), op.result_types
    for rank in reversed(ranks):
        placed = op if rank == ranks[0] else op.create(result_types=types, attributes=dict(op.attributes))
        placed.operands = [copies.get((operand, rank), operand) for operand in operands]
        for result, local in zip(op.results, placed.results, strict=True):
            set_type(local, with_layout(local, _on(layout_of(local), axis, rank)))
            if placed is not op:
                copies[result, rank] = local
        if placed is not op:
            Builder(op).insert(placed)


def _follow_operands(op: Operation, axis: Axis) -> None:
    """An op of the update runs where its operands lie. If they lie on several stages it runs on all, and where it
    is linear each stage adds its own part, so that one all-reduce serves the gradient norm.
    """
    operands = [
        layout_of(operand) for operand in op.operands[: 1 if isinstance(op, UpdateOp) else None] if is_tensor(operand)
    ]
    ranks = {dict(layout.at)[axis] for layout in operands if axis in dict(layout.at)}
    results = [layout_of(result) for result in op.results]
    if len(ranks) > 1 or any(axis in layout.partial for layout in operands):
        results = _pending(op, operands, results, axis) or results
    elif ranks:
        results = [_on(layout, axis, min(ranks)) for layout in results]
    for result, layout in zip(op.results, results, strict=True):
        set_type(result, with_layout(result, layout))


def _pending(op: Operation, operands: Sequence[Layout], results: Sequence[Layout], axis: Axis) -> list[Layout] | None:
    escapes = any(isinstance(use.operation, ReturnOp) for result in op.results for use in result.uses)
    if not isinstance(op, RuledOp) or escapes or any(layout.reduction != "sum" for layout in results):
        return None
    pending = [layout.with_partial((*layout.partial, axis)) for layout in results]
    found = fit(op.rule, tuple(operands), tuple(pending))
    return pending if found and axis in dict(found.carried) else None
