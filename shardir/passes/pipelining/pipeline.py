"""Microbatches, as a loop over stage functions."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.compile_stage import record_of
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.schedule import ScheduleOp, StageCall, Task, is_pipelined
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import mesh_of, refresh_signature, states_of, steps_of
from shardir.dialects.settings import update_options
from shardir.passes.dead_code import erase_superseded
from shardir.passes.pipelining.boundary import Boundary
from shardir.passes.pipelining.membership import loop_of
from shardir.passes.pipelining.outline import assign_tasks, is_crossing, outline, rank_of
from shardir.passes.pipelining.placement import draws_on_every_rank, producers
from shardir.passes.pipelining.schedules import STAGE_AXIS, timeline
from shardir.passes.sharding.views import is_view


@dataclass(frozen=True)
class Pipeline(ModulePass):
    """Turns the axis `mb` into a `dist.schedule` over one function for each stage and phase.

    Needs the reshards to be in place. `schedule` is "1f1b", "gpipe" or "interleaved". A batch reduction that depends
    on the inputs alone is computed before the loop, and any other that feeds the forward or backward pass is refused.
    Gradients accumulate and are reduced after the loop, or from ZeRO 2 on in each microbatch. Afterwards only the
    loop's functions have `mb` in their types.
    """

    name = "pipeline"

    schedule: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        options = update_options(op, schedule=self.schedule)
        if mesh_of(op).size_of(MICROBATCH_AXIS) == 1 or is_pipelined(op):
            return
        for function in steps_of(op)[:1]:
            loop = loop_of(list(function.body.block.ops), states_of(op), scatters=(options.zero or 0) >= 2)
            boundary = Boundary(function, loop)
            if loop:
                _schedule(op, function, boundary, options.schedule)
            refresh_signature(function)


def _schedule(module: ModuleOp, function: FuncOp, boundary: Boundary, name: str | None) -> None:
    mesh, ops = mesh_of(module), list(function.body.block.ops)
    loop, repeated = [op for op in ops if op in boundary.loop], _repeated(ops, boundary)
    ranks = mesh.size_of(STAGE_AXIS) if any(rank_of(op) is not None for op in loop) else 1
    stages = ranks * (len(record_of(module).stage_starts or ()) // ranks + 1)
    tasks = assign_tasks(loop, ranks, stages)
    functions, taken = outline(tasks, repeated, list(boundary.exits.values()))
    for outlined in functions:
        module.body.block.insert_op_before(outlined, function)

    # With one stage a rank the interleaved schedule is 1F1B.
    slots = timeline(
        "interleaved" if name is None or name == "1f1b" else name, ranks, stages, mesh.size_of(MICROBATCH_AXIS)
    )
    names = {outlined.sym_name.data for outlined in functions}
    calls = [call for slot in slots if (call := StageCall(Task(*slot[:2]), slot.microbatch)).task.function in names]
    operands = [boundary.entries[v].operands[0] if v in boundary.entries else v for v in taken]
    schedule = ScheduleOp.of(operands, [whole.type for whole in boundary.exits], calls)
    _put_first([*_prelude(ops, operands, boundary), schedule], function)
    for whole, result in zip(boundary.exits, schedule.results, strict=True):
        whole.replace_all_uses_with(result)
    gone = {*loop, *repeated, *boundary.entries.values(), *(whole.owner for whole in boundary.exits)}
    erase_superseded([op for op in ops if op in gone])


def _repeated(ops: Sequence[Operation], boundary: Boundary) -> set[Operation]:
    """What each call does anew, though it is the same for all microbatches: it reads and views the weights, and it
    gathers those of ZeRO 3, which would otherwise all be alive through the whole loop.
    """
    repeated, gathered = set[Operation](), set[Operation]()
    for op in ops:
        if op in boundary.loop or not op.results or op.results[0] in boundary.entries or is_crossing(op):
            continue
        is_pure = isinstance(op, AtenOp) and not op.is_random
        if _gathers_weight(op, repeated) or (is_pure and gathered.intersection(producers(op))):
            gathered.add(op)
        if op in gathered or isinstance(op, LoadOp) or (is_view(op) and op.operands[0].owner in repeated):
            repeated.add(op)
    return repeated


def _gathers_weight(op: Operation, repeated: set[Operation]) -> bool:
    if not isinstance(op, ReshardOp) or op.operands[0].owner not in repeated:
        return False
    source, target = layout_of(op.operands[0]), layout_of(op.results[0])
    return any(axis.name.partition(".")[0] == "dp" for axis in set(source.split_axes) - set(target.split_axes))


def _prelude(ops: Sequence[Operation], operands: Sequence[SSAValue], boundary: Boundary) -> list[Operation]:
    """What the loop needs, and the draws that come before any of that from one generator."""
    needed, prelude, draws = {value.owner for value in operands}, list[Operation](), False
    for op in reversed(ops):
        draws = draws or (op in needed and draws_on_every_rank(op))
        if op in needed or (draws and draws_on_every_rank(op)):
            if op.results[0] in boundary.exits:
                raise error_at(op, "rng='exact' cannot keep the order of draws with microbatches; use rng='shard'")
            needed.update(producers(op))
            prelude.append(op)
    return prelude[::-1]


def _put_first(ops: Sequence[Operation], function: FuncOp) -> None:
    for op in ops:
        if op.parent:
            op.detach()
    block = function.body.block
    assert block.first_op is not None
    block.insert_ops_before(ops, block.first_op)
