"""`@step`: loads, the imported trace, the update and stores."""

from collections.abc import Sequence

from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Region, SSAValue

from shardir.dialects.dist.origin import Origin, Phase
from shardir.dialects.dist.state import StoreOp
from shardir.dialects.dist.types import Tensor
from shardir.frontend.importer.attention import fold_dropout, fold_masks, fold_repeated_heads
from shardir.frontend.importer.importer import Importer, origin_attr
from shardir.frontend.importer.route import import_calls
from shardir.frontend.tracing.tape import Value, needed
from shardir.frontend.tracing.trace import Trace
from shardir.frontend.training.optimizers import Group
from shardir.frontend.training.startup import Startup
from shardir.frontend.training.update import FIRST_SCALE, LOSS_SCALE, Update
from shardir.options import Options


def step_function(
    trace: Trace,
    types: Sequence[Attribute],
    startup: Startup,
    groups: Sequence[Group],
    options: Options,
) -> FuncOp:
    block, exact = Block(arg_types=types), options.rng == "exact"
    b = Importer(block, exact=exact)
    wanted, kept = trace.results, trace.kept(exact)
    fold_masks(needed(kept))
    calls = needed(kept)
    known = _sources(b, block, trace, startup, {*wanted, *(operand for call in calls for operand in call.operands)})
    import_calls(b, calls, known, wanted)
    results = [b.find(value, known) for value in (*trace.outputs, *trace.metrics, *trace.stored)]
    for name, value in trace.writes.items():
        b.origin = origin_attr((value.call and value.call.origin) or Origin())
        b.insert(StoreOp.of(b.cast(b.find(value, known), startup.states[name].tensor.dtype), name))
    if groups:
        gradients = {name: b.find(value, known) for name, value in trace.gradients.items()}
        update = Update(b, block, startup.add_fill, startup.states, gradients)
        norm = update.emit(groups, options, trace.loss_scale and known[trace.loss_scale])
        results += [] if norm is None else [norm]
    block.add_op(ReturnOp(*results))
    fold_dropout(block)
    fold_repeated_heads(block)
    return FuncOp("step", (block.arg_types, [result.type for result in results]), Region(block))


def _sources(b: Importer, block: Block, trace: Trace, startup: Startup, used: set[Value]) -> dict[Value, SSAValue]:
    """The tape's inputs, from the function's arguments and from state."""
    known: dict[Value, SSAValue] = dict(zip(trace.batch, block.args, strict=True))
    for name, value in trace.states.items():
        if value in used:
            b.origin = origin_attr(Origin(Phase.FORWARD, name.rpartition(".")[0]))
            known[value] = b.load(startup.states[name])
    if trace.loss_scale is not None:
        b.origin = origin_attr(Origin(Phase.BACKWARD))
        known[trace.loss_scale] = b.load(startup.add_fill(LOSS_SCALE, "counter", Tensor((), "f32"), None, FIRST_SCALE))
    return known
