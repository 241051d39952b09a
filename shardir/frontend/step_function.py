"""`@step`: loads, the imported trace, the update and stores."""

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
from shardir.frontend.traced_step import TracedStep
from shardir.frontend.tracing.tape import RecordedCall, Value, needed
from shardir.frontend.tracing.trace import Trace
from shardir.frontend.training.startup import Startup
from shardir.frontend.training.update import FIRST_SCALE, LOSS_SCALE, Update


def step_function(traced: TracedStep, types: Sequence[Attribute], startup: Startup) -> FuncOp:
    """`types` are those of the batch's tensors, and then of any seeds that are arguments."""
    trace, options = traced.trace, traced.options
    block, exact = Block(arg_types=types), options.rng == "exact"
    b = Importer(block, exact=exact)
    wanted, kept = trace.results, trace.kept(exact)
    drop_constant_masks(needed(kept))
    calls = needed(kept)
    known = _sources(
        b,
        block,
        trace,
        startup,
        {*wanted, *(operand for call in calls for operand in call.operands)},
    )
    if traced.pauses:
        _import_around_yield(b, trace, calls, known, startup)
        results = []
    else:
        b.import_calls(calls, known)
        results = _outputs_and_stores(b, trace, known, startup)
    gradients = {name: b.find(value, known) for name, value in trace.gradients.items()}
    update, scale = (
        Update(b, block, startup.add_fill, startup.states, gradients),
        trace.loss_scale and known[trace.loss_scale],
    )
    if trace.call:
        results += [
            *(b.find(value, known) for value in trace.call.input_gradients.values()),
            *update.marked(),
        ]
    elif traced.groups:
        results += filter(None, [update.emit(traced.groups, options, scale)])
    elif gradients:
        results += update.returned(options, scale)
    block.add_op(ReturnOp(*results))
    fold_dropout(block)
    fold_repeated_heads(block)
    return FuncOp("step", (block.arg_types, [result.type for result in results]), Region(block))


def _outputs_and_stores(
    b: Importer, trace: Trace, known: dict[Value, SSAValue], startup: Startup
) -> list[SSAValue]:
    outputs = [b.find(value, known) for value in (*trace.outputs, *trace.metrics, *trace.stored)]
    for name, value in trace.writes.items():
        b.origin = origin_attr((value.call and value.call.origin) or Origin())
        b.insert(StoreOp.of(b.cast(b.find(value, known), startup.states[name].tensor.dtype), name))
    return outputs


def _import_around_yield(
    b: Importer,
    trace: Trace,
    calls: Sequence[RecordedCall],
    known: dict[Value, SSAValue],
    startup: Startup,
) -> None:
    """The forward pass with its stores, `dist.yield`, and then the backward pass."""
    assert trace.call is not None
    early = [*trace.outputs, *trace.stored, *trace.writes.values()]
    first = {*needed(early), *(call for call in calls if call.time < trace.call.turn)}
    forward, backward = (
        [call for call in calls if call in first],
        [call for call in calls if call not in first],
    )
    b.import_calls(forward, known)
    outputs = _outputs_and_stores(b, trace, known, startup)
    b.origin = origin_attr(Origin(Phase.FORWARD))
    b.insert(YieldOp.build(outputs, []))
    b.origin = origin_attr(Origin(Phase.BACKWARD))
    for index, (position, seed) in enumerate(zip(trace.call.seeded, trace.call.seeds, strict=True)):
        output = outputs[position]
        known[seed] = b.insert(
            SeedOp.build([output], [with_layout(output, None)], index=index)
        ).result
    b.import_calls(backward, known)


def _sources(
    b: Importer, block: Block, trace: Trace, startup: Startup, used: set[Value]
) -> dict[Value, SSAValue]:
    """The tape's inputs, from the function's arguments and from state."""
    known: dict[Value, SSAValue] = dict(
        zip([*trace.batch, *(trace.call.seeds if trace.call else ())], block.args, strict=False)
    )
    for name, value in trace.states.items():
        if value in used:
            b.origin = origin_attr(Origin(Phase.FORWARD, name.rpartition(".")[0]))
            known[value] = b.load(startup.states[name])
    if trace.loss_scale is not None:
        b.origin = origin_attr(Origin(Phase.BACKWARD))
        known[trace.loss_scale] = b.load(
            startup.add_fill(LOSS_SCALE, "counter", Tensor((), "f32"), None, FIRST_SCALE)
        )
    return known
