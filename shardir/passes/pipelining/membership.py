"""Which ops run once for each microbatch, and which once a step, before or after them."""

from collections.abc import Container, Iterable, Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import RuledOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.collectives import crossed_axes
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.microbatches import is_accumulated, is_split_by_microbatch
from shardir.dialects.dist.origin import Phase, error_at, phase_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import LoadOp, StateOp, StoreOp
from shardir.dialects.dist.tiles import TilesOp
from shardir.dialects.dist.types import is_tensor, layout_of
from shardir.dialects.module import mesh_of, states_of
from shardir.errors import ShardirError
from shardir.passes.pipelining.placement import WEIGHTS, producers
from shardir.passes.sharding.views import is_view


def loop_of(
    ops: Sequence[Operation],
    states: Mapping[str, StateOp],
    scatter_gradients: bool,
    may_wait: Container[Operation] = (),
    earlier: Iterable[Operation] = (),
) -> set[Operation]:
    """The ops that run for each microbatch. With `scatter_gradients`, so do the gradients' reduce-scatters.

    An op in `may_wait` that needs a value of the whole batch runs after the loop, on all rows. Any other is refused,
    unless that value is among those that a first pass has computed `earlier`.
    """
    before, loop = _before_loop(ops, states).union(earlier), set[Operation]()
    after: dict[Operation, Operation] = {}  # each op that must wait for all microbatches, with the op that is the cause
    for op in ops:
        if not op.results or op in before:
            continue
        sources = producers(op)
        reads_loop = not loop.isdisjoint(sources)
        cause = next((after[source] for source in sources if source in after), None)
        if cause is not None and computes_on_microbatch(op) and op not in may_wait:
            raise refusal(cause)
        if spans_microbatches(op):
            after[op] = op
            if scatter_gradients and reads_loop:
                loop.update(_scatter_early(op))
        elif cause is not None:
            after[op] = cause
        elif _reads_sum_from_outside(op, loop):
            if reads_loop:
                after[op] = op
        elif (
            reads_loop
            or (isinstance(op, RuledOp | ExchangeOp | TilesOp) and _is_split_by_microbatch(op))
            or _reshards_microbatch(op)
        ):
            loop.add(op)
    return loop


def in_each_microbatch(step: FuncOp) -> list[Operation]:
    """The ops of the forward and backward passes that `pipeline` will put in its loop: without microbatches, all."""
    module, ops = step.parent_op(), list(step.body.block.ops)
    assert isinstance(module, ModuleOp)
    has_loop = mesh_of(module).size_of(MICROBATCH_AXIS) > 1
    loop = loop_of(ops, states_of(module), False, may_wait=set(ops)) if has_loop else set(ops)
    return [op for op in ops if op in loop and op.results and phase_of(op) != Phase.UPDATE]


def only_returned(ops: Sequence[Operation]) -> set[Operation]:
    """The ops that no state and no gradient depends on, such as those of a metric."""
    stored = {op for op in ops if isinstance(op, StoreOp) or phase_of(op) == Phase.BACKWARD}
    for op in reversed(ops):
        if op in stored:
            stored.update(producers(op))
    return set(ops) - stored


def _before_loop(ops: Sequence[Operation], states: Mapping[str, StateOp]) -> set[Operation]:
    """The batch reductions that microbatches need and that depend on no parameter, with all that they depend on."""
    from_weights = depending_on_weights(ops, states)
    needed, before = set[Operation](), set[Operation]()
    for op in reversed(ops):
        if op in needed and op not in from_weights and spans_microbatches(op):
            before.add(op)
        if op in before:
            before.update(producers(op))
        if op in needed or computes_on_microbatch(op):
            needed.update(producers(op))
    return before


def depending_on_weights(ops: Sequence[Operation], states: Mapping[str, StateOp]) -> set[Operation]:
    found = set[Operation]()
    for op in ops:
        loads_weight = isinstance(op, LoadOp) and states[op.symbol].role in WEIGHTS
        if loads_weight or found.intersection(producers(op)):
            found.add(op)
    return found


def _partial_operands(op: Operation) -> list[SSAValue]:
    """The operands whose true value is a reduction over the microbatches."""
    return [value for value in op.operands if is_tensor(value) and is_accumulated(layout_of(value))]


def _reads_sum_from_outside(op: Operation, loop: set[Operation]) -> bool:
    """Whether an operand is already summed over all microbatches. In the loop it would count once for each."""
    return any(value.owner not in loop for value in _partial_operands(op))


def _is_split_by_microbatch(op: Operation) -> bool:
    return any(is_split_by_microbatch(layout_of(value)) for value in (*op.operands, *op.results) if is_tensor(value))


def computes_on_microbatch(op: Operation) -> bool:
    return (
        isinstance(op, RuledOp | ExchangeOp | TilesOp) and phase_of(op) != Phase.UPDATE and _is_split_by_microbatch(op)
    )


def _reshards_microbatch(op: Operation) -> bool:
    """Whether an op is a reshard within each microbatch."""
    if not isinstance(op, ReshardOp):
        return False
    source, target = layout_of(op.operands[0]), layout_of(op.results[0])
    crosses = any(axis.name == MICROBATCH_AXIS for axis in crossed_axes(source, target))
    return is_split_by_microbatch(source) and is_split_by_microbatch(target) and not crosses


def spans_microbatches(op: Operation) -> bool:
    """Whether an op is a reshard that needs every microbatch, or one that is cheaper to do once on their sum."""
    if not isinstance(op, ReshardOp) or _reshards_microbatch(op):
        return False
    source, target = layout_of(op.operands[0]), layout_of(op.results[0])
    return is_split_by_microbatch(source) or is_accumulated(source) or is_accumulated(target)


def _scatter_early(op: Operation) -> Iterable[Operation]:
    """Moves the part of a reduction that shrinks the shard into the loop, so that only the shard accumulates.

    The rest, such as the sum over ZeRO's groups, is done once after the loop.
    """
    source, target = layout_of(op.operands[0]), layout_of(op.results[0])
    pending = [axis for axis in source.partial if axis not in target.split_axes]
    shrinks = source.at == target.at and len(pending) < len(source.partial)
    if not is_accumulated(source) or not shrinks or target.partial or is_split_by_microbatch(target):
        return ()
    builder = Builder(op)
    op.operands = [builder.reshard(op.operands[0], target.with_partial(pending, source.reduction))]
    return builder.emitted


def _first_reduction(op: Operation) -> Operation:
    """Follows a pending reduction over the microbatches back to the op that began it."""
    while pending := [value.owner for value in _partial_operands(op) if isinstance(value.owner, Operation)]:
        op = next((source for source in pending if not isinstance(source, ReshardOp)), pending[0])
    return op


def _first_real_user(reshard: Operation) -> Operation:
    """The op that the reshard was inserted for, looking through views."""
    op = reshard
    while (op is reshard or is_view(op)) and (use := op.results[0].first_use):
        op = use.operation
    return op


def cause_of(reshard: Operation) -> Operation:
    """The model's op that a reshard across microbatches is there for, since the user never wrote the reshard."""
    return (_first_reduction if is_accumulated(layout_of(reshard.operands[0])) else _first_real_user)(reshard)


def refusal(reshard: Operation) -> ShardirError:
    culprit = cause_of(reshard)
    problem = "reduces over the batch" if is_accumulated(layout_of(reshard.operands[0])) else "needs the whole batch"
    name = culprit.arg("target", culprit.name) if isinstance(culprit, RuledOp) else culprit.name
    return error_at(
        culprit,
        f"microbatches would change the answer: {name} {problem}, and later layers then use its result, so each of "
        "them would need a pass of its own; use microbatches=1, or a layer that treats each example on its own, which "
        "batch_norm does not",
    )
