"""Builds `@step` from a trace: loads of state, the tape's calls, stores and the update."""

from collections.abc import Sequence

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Region, SSAValue

from shardir.dialects.calls import SeedOp, YieldOp
from shardir.dialects.dist.origin import Origin, Phase
from shardir.dialects.dist.state import StoreOp
from shardir.dialects.dist.types import Tensor, with_layout
from shardir.frontend.importer.attention import fold_dropout, fold_repeated_heads
from shardir.frontend.importer.constant_masks import drop_constant_masks
from shardir.frontend.importer.importer import Importer, origin_attr
from shardir.frontend.importer.manual import stack_manual_values
from shardir.frontend.traced_step import TracedStep
from shardir.frontend.tracing.tape import RecordedCall, Value, needed
from shardir.frontend.tracing.trace import Trace
from shardir.frontend.training.startup import Startup
from shardir.frontend.training.update import FIRST_SCALE, LOSS_SCALE, Update
from shardir.interop.private.op_schemas import schema_of
from shardir.passes.remarks import remark_at


def step_function(traced: TracedStep, types: Sequence[Attribute], startup: Startup) -> FuncOp:
    """Returns `@step`, and adds the states that its update needs to `startup`.

    `types` are those of the batch's tensors, and then of any seeds that are arguments.
    """
    trace = traced.trace
    options = traced.options
    block = Block(arg_types=types)
    b = Importer(block, exact=options.rng == "exact")
    drop_constant_masks(needed(traced.kept))
    calls = needed(traced.kept)  # without those that only made such masks
    used = {*trace.results, *(operand for call in calls for operand in call.operands)}
    known = _sources(b, block, trace, startup, used)
    if traced.pauses:
        _import_around_yield(b, trace, calls, known, startup)
        results = []
    else:
        b.import_calls(calls, known)
        results = _outputs_and_stores(b, trace, known, startup)
    gradients = {name: b.find(value, known) for name, value in trace.gradients.items()}
    update = Update(b, block, startup.add_fill, startup.states, gradients)
    scale = trace.loss_scale and known[trace.loss_scale]
    if trace.call:
        results += [b.find(value, known) for value in trace.call.input_gradients.values()]
        results += update.marked()
    elif traced.groups:
        results += filter(None, [update.emit(traced.groups, options, scale)])
    elif gradients:
        results += update.returned(options, scale)
    block.add_op(ReturnOp(*results))
    if trace.reads_mesh:
        stack_manual_values(block, b.draws_along)
    _remark_on_unused_constraints(trace, used)
    fold_dropout(block)
    fold_repeated_heads(block)
    return FuncOp("step", (block.arg_types, [result.type for result in results]), Region(block))


def _remark_on_unused_constraints(trace: Trace, used: set[Value]) -> None:
    """Remarks on each constraint whose operand the program uses, but not its result."""
    calls = (value.call for value in trace.constraints if value not in used)
    origins = (call.origin for call in calls if call and _is_used(call.operands[0], used))
    for origin in dict.fromkeys(filter(None, origins)):
        if origin.phase == Phase.FORWARD:
            remark_at(
                f"{origin.file}:{origin.line}",
                "nothing uses this constraint's result; write x = shardir.constrain(x, ...)",
            )


def _is_used(value: Value, used: set[Value]) -> bool:
    """Returns whether a value is used, or the one that it is a view of."""
    while value not in used and value.call and schema_of(value.call.op).is_view:
        value = value.call.operands[0]
    return value in used


def _outputs_and_stores(
    b: Importer, trace: Trace, known: dict[Value, SSAValue], startup: Startup
) -> list[SSAValue]:
    """Emits a store for each state that the model writes, and returns the step's outputs."""
    outputs = [b.find(value, known) for value in (*trace.outputs, *trace.metrics, *trace.stored)]
    for name, value in trace.writes.items():
        b.origin = origin_attr((value.call and value.call.origin) or Origin())
        stored = b.cast(b.find(value, known), startup.states[name].tensor.dtype)
        b.insert(StoreOp.of(stored, name))
    return outputs


def _import_around_yield(
    b: Importer,
    trace: Trace,
    calls: Sequence[RecordedCall],
    known: dict[Value, SSAValue],
    startup: Startup,
) -> None:
    """Emits the forward pass with its stores, `dist.yield`, and then the backward pass."""
    assert trace.call is not None
    early = [*trace.outputs, *trace.stored, *trace.writes.values()]
    first = {*needed(early), *(call for call in calls if call.time < trace.call.turn)}
    forward = [call for call in calls if call in first]
    backward = [call for call in calls if call not in first]
    b.import_calls(forward, known)
    outputs = _outputs_and_stores(b, trace, known, startup)
    b.origin = origin_attr(Origin(Phase.FORWARD))
    b.insert(YieldOp.build(outputs, []))
    b.origin = origin_attr(Origin(Phase.BACKWARD))
    for index, (position, seed) in enumerate(zip(trace.call.seeded, trace.call.seeds, strict=True)):
        output = outputs[position]
        seed_op = SeedOp.build([output], [with_layout(output, None)], index=index)
        known[seed] = b.insert(seed_op).result
    b.import_calls(backward, known)


def _sources(
    b: Importer, block: Block, trace: Trace, startup: Startup, used: set[Value]
) -> dict[Value, SSAValue]:
    """Returns the IR value of each input of the tape. Emits loads of the states that are `used`."""
    seeds = trace.call.seeds if trace.call else []
    # A program that pauses has no arguments for its seeds, so the zip may end before them.
    known: dict[Value, SSAValue] = dict(zip([*trace.batch, *seeds], block.args, strict=False))
    for name, value in trace.states.items():
        if value in used:
            b.origin = origin_attr(Origin(Phase.FORWARD, name.rpartition(".")[0]))
            known[value] = b.load(startup.states[name])
    if trace.loss_scale is not None:
        b.origin = origin_attr(Origin(Phase.BACKWARD))
        state = startup.add_fill(LOSS_SCALE, "counter", Tensor((), "f32"), None, FIRST_SCALE)
        known[trace.loss_scale] = b.load(state)
    return known
