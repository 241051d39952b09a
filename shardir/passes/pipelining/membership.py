"""Decides which ops run once for each microbatch, and which once a step, before or after them.

The types tell: a value is split over the axis `mb` if each microbatch has its own rows of it, and
partial over `mb` if it is a sum over the microbatches.
"""

from collections.abc import Container, Iterable, Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult, SSAValue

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
from shardir.passes.dataflow import backward_slice, producers
from shardir.passes.pipelining.placement import WEIGHT_ROLES
from shardir.passes.sharding.views import is_view
from shardir.support.errors import ShardirError


def loop_of(
    ops: Sequence[Operation],
    states: Mapping[str, StateOp],
    scatter_gradients: bool,
    may_wait: Container[Operation] = (),
    earlier: Iterable[Operation] = (),
) -> set[Operation]:
    """Returns the ops that run for each microbatch.

    With `scatter_gradients`, it also changes the IR: the gradients' reduce-scatters are inserted,
    and join the loop.

    An op in `may_wait` that needs a value of the whole batch runs after the loop, on all rows. Any
    other is refused, unless that value comes from `earlier`: the ops of a preliminary loop over the
    microbatches (see `first_pass.py`).
    """
    before = _before_loop(ops, states).union(earlier)
    loop = set[Operation]()
    # Each op that must wait for all microbatches, with the op that is the cause.
    after: dict[Operation, Operation] = {}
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
        elif reads_loop or _computes_on_split_rows(op) or _reshards_microbatch(op):
            loop.add(op)
    return loop


def in_each_microbatch(step: FuncOp) -> list[Operation]:
    """Returns the forward and backward ops that `pipeline` will put in its loop.

    Without microbatches, that is all of them.
    """
    module = step.parent_op()
    ops = list(step.body.block.ops)
    assert isinstance(module, ModuleOp)
    loop = set(ops)
    if mesh_of(module).size_of(MICROBATCH_AXIS) > 1:
        loop = loop_of(ops, states_of(module), scatter_gradients=False, may_wait=set(ops))
    return [op for op in ops if op in loop and op.results and phase_of(op) != Phase.UPDATE]


def only_returned(ops: Sequence[Operation]) -> set[Operation]:
    """Returns the ops that no state and no gradient depends on, such as those of a metric."""
    roots = (op for op in ops if isinstance(op, StoreOp) or phase_of(op) == Phase.BACKWARD)
    return set(ops).difference(backward_slice(roots, ops))


def _before_loop(ops: Sequence[Operation], states: Mapping[str, StateOp]) -> set[Operation]:
    """Returns the ops that run before the loop, such as those that count the batch's tokens.

    They are the reductions over the batch that microbatches need and that depend on no parameter,
    with all that they depend on.
    """
    from_weights = depending_on_weights(ops, states)
    needed = set[Operation]()
    before = set[Operation]()
    for op in reversed(ops):
        if op in needed and op not in from_weights and spans_microbatches(op):
            before.add(op)
        if op in before:
            before.update(producers(op))
        if op in needed or computes_on_microbatch(op):
            needed.update(producers(op))
    return before


def depending_on_weights(ops: Sequence[Operation], states: Mapping[str, StateOp]) -> set[Operation]:
    """Returns the loads of weights, and all ops that follow from them."""
    found = set[Operation]()
    for op in ops:
        loads_weight = isinstance(op, LoadOp) and states[op.symbol].role in WEIGHT_ROLES
        if loads_weight or found.intersection(producers(op)):
            found.add(op)
    return found


def _partial_operands(op: Operation) -> list[SSAValue]:
    """Returns the operands whose true value is a reduction over the microbatches."""
    return [value for value in op.operands if is_tensor(value) and is_accumulated(layout_of(value))]


def _reads_sum_from_outside(op: Operation, loop: set[Operation]) -> bool:
    """Returns whether an operand is already summed over all microbatches.

    In the loop it would count once for each.
    """
    return any(value.owner not in loop for value in _partial_operands(op))


def _computes_on_split_rows(op: Operation) -> bool:
    """Returns whether an op computes, and each microbatch has its own part of a tensor of it."""
    if not isinstance(op, RuledOp | ExchangeOp | TilesOp):
        return False
    tensors = filter(is_tensor, (*op.operands, *op.results))
    return any(is_split_by_microbatch(layout_of(value)) for value in tensors)


def computes_on_microbatch(op: Operation) -> bool:
    """Returns whether an op is part of one microbatch's forward or backward pass."""
    return _computes_on_split_rows(op) and phase_of(op) != Phase.UPDATE


def _reshards_microbatch(op: Operation) -> bool:
    """Returns whether an op is a reshard within each microbatch."""
    if not isinstance(op, ReshardOp):
        return False
    source = layout_of(op.operands[0])
    target = layout_of(op.results[0])
    crosses = any(axis.name == MICROBATCH_AXIS for axis in crossed_axes(source, target))
    return is_split_by_microbatch(source) and is_split_by_microbatch(target) and not crosses


def spans_microbatches(op: Operation) -> bool:
    """Returns whether a reshard needs every microbatch, or is cheaper to do once on their sum."""
    if not isinstance(op, ReshardOp) or _reshards_microbatch(op):
        return False
    source = layout_of(op.operands[0])
    target = layout_of(op.results[0])
    return is_split_by_microbatch(source) or is_accumulated(source) or is_accumulated(target)


def _scatter_early(op: Operation) -> Iterable[Operation]:
    """Splits off the part of a reduction that shrinks the shard, and returns the new ops.

    That part belongs in the loop, so that only the shard accumulates. The rest, such as the sum
    over ZeRO's groups, is done once after the loop.
    """
    source = layout_of(op.operands[0])
    target = layout_of(op.results[0])
    pending = [axis for axis in source.partial if axis not in target.split_axes]
    shrinks = source.at == target.at and len(pending) < len(source.partial)
    ends_reduced = not target.partial and not is_split_by_microbatch(target)
    if not (is_accumulated(source) and shrinks and ends_reduced):
        return ()
    builder = Builder(op)
    op.operands = [builder.reshard(op.operands[0], target.with_partial(pending, source.reduction))]
    return builder.emitted


def _first_reduction(op: Operation) -> Operation:
    """Follows a pending reduction over the microbatches back to the op that began it."""
    while True:
        sources = [value.op for value in _partial_operands(op) if isinstance(value, OpResult)]
        if not sources:
            return op
        op = next((source for source in sources if not isinstance(source, ReshardOp)), sources[0])


def _first_real_user(reshard: Operation) -> Operation:
    """Returns the op that the reshard was inserted for, looking through views."""
    op = reshard
    while (op is reshard or is_view(op)) and (use := op.results[0].first_use):
        op = use.operation
    return op


def cause_of(reshard: Operation) -> Operation:
    """Returns the model's op that a reshard across microbatches is there for.

    Messages name that op, since the user never wrote the reshard.
    """
    if is_accumulated(layout_of(reshard.operands[0])):
        return _first_reduction(reshard)
    return _first_real_user(reshard)


def refusal(reshard: Operation) -> ShardirError:
    """Returns the error for a reshard across microbatches whose result later layers use."""
    culprit = cause_of(reshard)
    reduces = is_accumulated(layout_of(reshard.operands[0]))
    problem = "reduces over the batch" if reduces else "needs the whole batch"
    name = culprit.arg("target", culprit.name) if isinstance(culprit, RuledOp) else culprit.name
    return error_at(
        culprit,
        f"microbatches would change the answer: {name} {problem}, and later layers then use its "
        "result, so each of them would need a pass of its own; use microbatches=1, or a layer that "
        "treats each example on its own, which batch_norm does not",
    )
