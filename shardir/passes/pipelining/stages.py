"""The `stages` pass, which cuts a step into stages and puts each on a slice of the mesh."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from shardir.dialects.aten.assertions import ASSERT
from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.compile_stage import record_of, update_record
from shardir.dialects.dist.mesh import Axis
from shardir.dialects.dist.origin import Phase, origin_of, phase_of, set_origin
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import mesh_of, refresh_signature, states_of, steps_of, values_of
from shardir.dialects.settings import options_of, update_options
from shardir.passes.cost import cluster_of, op_seconds
from shardir.passes.pipelining.cuts import StageCut, balance, named_cuts, pinned_cuts, possible_cuts
from shardir.passes.pipelining.placement import StagePlacement
from shardir.passes.pipelining.schedules import STAGE_AXIS, Schedule, schedule_for
from shardir.passes.pipelining.slices import put_ops_on_stages, put_states_on_stages
from shardir.passes.unfolding.stacks import unfold_stacks
from shardir.support.errors import ShardirError


@dataclass(frozen=True)
class Stages(ModulePass):
    """Puts each op and state on its stage's slice of the mesh, so that a value between stages needs
    a reshard.

    Needs every tensor to have a layout. `stages` names the modules that begin stages 1, 2, ...;
    without it the stages are balanced by cost. Stage `s` lies at `pp = s` modulo the axis. A
    parameter, its optimizer state and its update lie on the first stage that uses it. What depends
    on no parameter is computed on each stage that needs it. States that already lie on slices stay
    there, and without `stages` they decide the cuts. A step that already uses `pp` is left alone.
    """

    name = "stages"

    stages: tuple[str, ...] | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        names = update_options(op, stages=self.stages).stages
        axis = Axis(STAGE_AXIS, mesh_of(op).size_of(STAGE_AXIS))
        if names and axis.size == 1:
            raise ShardirError(
                f"stages needs a 'pp' axis of at least 2, but the mesh is {mesh_of(op)}"
            )
        has_run = record_of(op).stage_starts is not None
        if axis.size == 1 or has_run or not (names or states_of(op)):
            return
        unfold_stacks(op)  # a layer's stage is part of its types
        for function in steps_of(op)[:1]:
            if not _uses(function, axis):
                _place(op, function, axis, names)


def _uses(function: FuncOp, axis: Axis) -> bool:
    """Returns whether a layout that was written by hand already involves the axis.

    Loads do not count, since they only repeat their states' layouts.
    """
    layouts = {
        layout_of(value) for value in values_of(function) if not isinstance(value.owner, LoadOp)
    }
    return any(axis not in layout.replica_axes for layout in layouts)


def _place(module: ModuleOp, step: FuncOp, axis: Axis, names: Sequence[str] | None) -> None:
    """Cuts the step, writes the stages into its types, and records where they begin."""
    states = states_of(module)
    _assert_on_all_stages(step)
    ops = list(step.body.block.ops)
    for name, state in states.items():
        layout = layout_of(state.type)
        if axis in layout.split_axes:
            raise ShardirError(
                f"{name!r} is laid out as {layout}, but 'pp' holds stages; "
                "give that axis another name"
            )
    placement = StagePlacement(ops, states)
    cuts = _cuts(module, placement, axis, names)
    stages = placement.stages(cuts)
    put_states_on_stages(states, placement.state_stages(stages), axis)
    put_ops_on_stages(ops, stages, states, axis)
    refresh_signature(step)
    update_record(module, stage_starts=tuple(cut.module for cut in cuts))


def _assert_on_all_stages(step: FuncOp) -> None:
    """Moves each assertion to the start of the update, so that no stage writes if one fails."""
    block = step.body.block
    computing = [op for op in block.ops if isinstance(op, AtenOp) and phase_of(op) != Phase.UPDATE]
    others = [op for op in computing if op.name != ASSERT]
    for op in reversed(computing):
        if op.name == ASSERT and others:
            set_origin(op, origin_of(op)._replace(phase=Phase.UPDATE))
            op.detach()
            block.insert_op_after(op, others[-1])


def _cuts(
    module: ModuleOp, placement: StagePlacement, axis: Axis, names: Sequence[str] | None
) -> list[StageCut]:
    """Returns the cuts that the user has named, or that pinned state implies, or balanced ones."""
    schedule = schedule_for(options_of(module).schedule, axis.size)
    layouts = (layout_of(state.type) for state in placement.states.values())
    is_pinned = any(axis in dict(layout.at) for layout in layouts)
    if is_pinned and not names:
        return pinned_cuts(placement.forward, placement.weights, axis.size)
    if names is None:
        return _balanced_cuts(module, placement, axis.size * schedule.stages_per_rank)
    return _checked_cuts(placement, names, axis.size, schedule)


def _checked_cuts(
    placement: StagePlacement, names: Sequence[str], ranks: int, schedule: Schedule
) -> list[StageCut]:
    """Returns the cuts at `names`, or raises if they suit neither the ranks nor the schedule."""
    cuts = named_cuts(placement.forward, names)
    count = len(names) + 1
    if count % ranks or (count > ranks and not schedule.allows_more_stages):
        raise ShardirError(
            f"stages names {len(names)} modules, which makes {count} stages, but pp = {ranks}; "
            f"name {ranks - 1}, or make a multiple of {ranks} stages with schedule='interleaved'"
        )
    if placement.floating.issuperset(placement.forward[: cuts[0].start]):
        raise ShardirError(
            f"stage 0 would be empty, since the model begins with {names[0]!r}; "
            "name stages 1, 2, ... only"
        )
    return cuts


def _balanced_cuts(module: ModuleOp, placement: StagePlacement, count: int) -> list[StageCut]:
    """Returns the cuts that make `count` stages whose forward passes take about equally long."""
    cuts = possible_cuts(placement.forward, placement.weights)
    cluster = cluster_of(module)
    if len(cuts) + 1 < count:
        parts = f"{len(cuts) + 1} parts" if cuts else "1 part"
        raise ShardirError(
            f"the model cannot fill {count} stages: it has {parts} with parameters; "
            "make pp smaller, or name finer cuts with stages="
        )
    seconds = [
        op_seconds(op, cluster) if isinstance(op, RuledOp) else 0.0 for op in placement.forward
    ]
    bounds = itertools.pairwise([0, *(cut.start for cut in cuts), len(seconds)])
    part_seconds = [sum(seconds[start:end]) for start, end in bounds]
    return [cuts[part - 1] for part in balance(part_seconds, count)]
