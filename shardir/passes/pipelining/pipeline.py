"""The `pipeline` pass, which builds the loop over microbatches.

Before it, a microbatch is only a coordinate of the axis `mb` in the types. Its steps are:

- `first_pass` repeats the ops that values of the whole batch come from.
- `membership` finds the ops that must run for each microbatch.
- `boundary` marks where values enter and leave them.
- `tasks` sorts them by stage and phase, and `weight_gradients` splits the backward tasks if the
  schedule wants that.
- `outline` moves them into functions, together with the cheap ops that `repeated` finds.
- `timeline` orders the calls.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.compile_stage import record_of, update_record
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.schedule import FIRST_PASS, ScheduleOp, StageCall, is_pipelined
from shardir.dialects.module import mesh_of, refresh_signature, states_of, steps_of
from shardir.dialects.settings import options_of, update_options
from shardir.passes.dataflow import producers
from shardir.passes.dead_code import erase_superseded
from shardir.passes.pipelining.boundary import Boundary, mark_boundaries
from shardir.passes.pipelining.first_pass import derive_first_pass
from shardir.passes.pipelining.membership import loop_of, only_returned
from shardir.passes.pipelining.outline import outline
from shardir.passes.pipelining.placement import uses_shared_generator
from shardir.passes.pipelining.repeated import repeated_in_each_call
from shardir.passes.pipelining.schedules import (
    STAGE_AXIS,
    calls_by_rank,
    splits_backward,
    written_calls,
)
from shardir.passes.pipelining.tasks import assign_tasks, rank_of
from shardir.passes.pipelining.timeline import split_stages, timeline
from shardir.passes.pipelining.weight_gradients import separate_convolutions, with_weight_tasks
from shardir.passes.unfolding.stacks import unfold_stacks
from shardir.support.errors import ShardirError


@dataclass(frozen=True)
class PipelineMicrobatches(ModulePass):
    """Turns the microbatch axis `mb` into a loop: a `dist.schedule` over one function for each
    stage and phase.

    Needs `insert-reshards`. `schedule` is "1f1b", "gpipe", "interleaved", "zero-bubble", or the
    calls themselves, as in "0F0 0F1 0B0 0B1". A stage that has `W` calls gets a third function, for
    its weight gradients. Afterwards only the loop's functions have `mb` in their types.

    Gradients accumulate in the loop and are reduced after it; from ZeRO 2 on, each microbatch
    reduce-scatters its own. A reduction over the batch that depends on no parameter, such as a
    token count, is computed before the loop. One that does, as a balancing or a contrastive loss
    has, comes from a first pass: an earlier `dist.schedule`, whose functions begin with `first.`.
    If layers use such a value, as after batch norm, the program is refused.
    """

    name = "pipeline"

    schedule: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        options = update_options(op, schedule=self.schedule)
        microbatches = mesh_of(op).size_of(MICROBATCH_AXIS)
        _check_count(options.schedule, options.fixed_microbatches or microbatches)
        if microbatches == 1 or is_pipelined(op):
            return
        unfold_stacks(op)  # a value cannot pass from a loop of one function into that of another
        for step in steps_of(op)[:1]:
            if splits_backward(options.schedule):
                separate_convolutions(step.body.block)
            for boundary, prefix in zip(_boundaries(op, step), (FIRST_PASS, ""), strict=True):
                if boundary.loop:
                    _replace_loop(op, step, boundary, prefix)
            refresh_signature(step)


def _check_count(schedule: str | None, microbatches: int) -> None:
    """Raises if a schedule that lists its calls is for another number of microbatches."""
    listed = max((call.microbatch + 1 for call in written_calls(schedule)), default=microbatches)
    if listed != microbatches:
        raise ShardirError(f"the schedule is for microbatches={listed}, not {microbatches}")


def _boundaries(module: ModuleOp, step: FuncOp) -> list[Boundary]:
    """Finds and marks two loops: the first pass, which is mostly empty, and the step's own."""
    block = step.body.block
    states = states_of(module)
    # A model's metrics and outputs can be computed after the loop.
    may_wait = only_returned(list(block.ops)) if convention_of(module).outputs else ()
    first = derive_first_pass(list(block.ops), states, may_wait)
    if first.causes:
        update_record(module, first_pass=first.causes)
    scatters = (options_of(module).zero or 0) >= 2
    earlier = first.loop | first.whole_batch
    loop = loop_of(list(block.ops), states, scatters, may_wait, earlier)
    return mark_boundaries(step, [first.loop, loop])


def _replace_loop(module: ModuleOp, step: FuncOp, boundary: Boundary, prefix: str) -> None:
    """Moves the loop's ops into functions, and leaves a `dist.schedule` in their place."""
    ops = list(step.body.block.ops)
    loop = [op for op in ops if op in boundary.loop]
    repeated = repeated_in_each_call(ops, boundary)
    ranks, stages = _count_ranks_and_stages(module, loop)
    calls = _calls(module, ranks, stages)

    tasks = with_weight_tasks(assign_tasks(loop, ranks, stages), split_stages(calls))
    functions, inputs = outline(tasks, repeated, list(boundary.exits.values()), prefix)
    module.body.block.insert_ops_before(functions, step)

    operands = [boundary.outside(value) for value in inputs]
    result_types = [result.type for result in boundary.exits]
    names = {function.sym_name.data for function in functions}  # evaluation has no backward ones
    calls = [call for call in calls if prefix + call.task.function in names]
    schedule = ScheduleOp.of(operands, result_types, calls, prefix)
    _move_to_front([*_needed_before_loop(ops, operands, boundary), schedule], step)
    for old, new in zip(boundary.exits, schedule.results, strict=True):
        old.replace_all_uses_with(new)

    exits = (result.owner for result in boundary.exits)
    moved = {*loop, *repeated, *boundary.entries.values(), *exits}
    erase_superseded([op for op in ops if op in moved])


def _count_ranks_and_stages(module: ModuleOp, loop: Sequence[Operation]) -> tuple[int, int]:
    """Returns the pipeline's number of ranks, and its number of stages.

    Plain gradient accumulation has one of each. Every rank has equally many stages, of which some
    may be empty.
    """
    has_stages = any(rank_of(op) is not None for op in loop)
    ranks = mesh_of(module).size_of(STAGE_AXIS) if has_stages else 1
    stages = len(record_of(module).stage_starts or ()) + 1
    return ranks, ranks * math.ceil(stages / ranks)


def _calls(module: ModuleOp, ranks: int, stages: int) -> list[StageCall]:
    """Returns the calls of all ranks, in one order."""
    microbatches = mesh_of(module).size_of(MICROBATCH_AXIS)
    by_rank = calls_by_rank(options_of(module).schedule, ranks, stages, microbatches)
    return [slot.call for slot in timeline(by_rank, stages, microbatches)]


def _needed_before_loop(
    ops: Sequence[Operation], operands: Sequence[SSAValue], boundary: Boundary
) -> list[Operation]:
    """Returns the ops that compute the loop's operands, in order.

    Under rng="exact" all random ops share one generator, so one that moves takes all the earlier
    ones with it.
    """
    needed = {value.owner for value in operands}
    found: list[Operation] = []
    has_random_op = False
    for op in reversed(ops):
        is_random = uses_shared_generator(op)
        if op not in needed and not (is_random and has_random_op):
            continue
        if op.results[0] in boundary.exits:
            raise error_at(
                op, "rng='exact' cannot keep the order of draws with microbatches; use rng='shard'"
            )
        has_random_op |= is_random
        needed.update(producers(op))
        found.append(op)
    return found[::-1]


def _move_to_front(ops: Sequence[Operation], function: FuncOp) -> None:
    for op in ops:
        if op.parent:
            op.detach()
    block = function.body.block
    assert block.first_op is not None
    block.insert_ops_before(ops, block.first_op)
