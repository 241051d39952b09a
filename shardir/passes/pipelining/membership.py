"""Which ops run once for each microbatch, and which once a step, before or after them."""

from collections.abc import Iterable, Mapping, Sequence

from xdsl.ir import Operation

from shardir.dialects.aten.op import RuledOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.collectives import crossed_axes
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.origin import error_at, origin_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.schedule import is_partial_in_time, is_split_in_time
from shardir.dialects.dist.state import LoadOp, StateOp
from shardir.dialects.dist.types import is_tensor, layout_of
from shardir.errors import ShardirError
from shardir.passes.pipelining.placement import WEIGHTS, producers
from shardir.passes.sharding.views import is_view


def loop_of(ops: Sequence[Operation], states: Mapping[str, StateOp], scatters: bool) -> set[Operation]:
    """The ops that run for each microbatch. With `scatters`, each microbatch's gradients are reduce-scattered."""
    first, loop = _computed_first(ops, states), set[Operation]()
    late: dict[Operation, Operation] = {}
    """The ops that need all microbatches to have run, each with the reshard that makes it so."""
    for op in (op for op in ops if op.results and op not in first):
        sources = producers(op)
        waited = next((late[source] for source in sources if source in late), None)
        if waited is not None and _computes_on_rows(op):
            raise _refusal(waited)
        if _spans_microbatches(op):
            late[op] = op
            if scatters and loop.intersection(sources):
                loop.update(_scatter_early(op))
        elif waited is not None:
            late[op] = waited
        elif any(is_partial_in_time(layout_of(v)) and v.owner not in loop for v in op.operands if is_tensor(v)):
            late |= {op: op} if loop.intersection(sources) else {}
        elif loop.intersection(sources) or (isinstance(op, RuledOp) and _has_rows(op)) or _moves_rows(op):
            loop.add(op)
    return loop


def _computed_first(ops: Sequence[Operation], states: Mapping[str, StateOp]) -> set[Operation]:
    """The batch reductions that microbatches need and that depend on no parameter, with all that they depend on."""
    learned = set[Operation]()
    for op in ops:
        if (isinstance(op, LoadOp) and states[op.symbol].role in WEIGHTS) or learned.intersection(producers(op)):
            learned.add(op)
    needed, first = set[Operation](), set[Operation]()
    for op in reversed(ops):
        if op in needed and op not in learned and _spans_microbatches(op):
            first.add(op)
        if op in first:
            first.update(producers(op))
        if op in needed or _computes_on_rows(op):
            needed.update(producers(op))
    return first


def _has_rows(op: Operation) -> bool:
    return any(is_split_in_time(layout_of(value)) for value in (*op.operands, *op.results) if is_tensor(value))


def _computes_on_rows(op: Operation) -> bool:
    return isinstance(op, RuledOp) and origin_of(op).phase != "update" and _has_rows(op)


def _moves_rows(op: Operation) -> bool:
    """Whether an op is a reshard within each microbatch."""
    if not isinstance(op, ReshardOp):
        return False
    source, target = layout_of(op.operands[0]), layout_of(op.results[0])
    crosses = any(axis.name == MICROBATCH_AXIS for axis in crossed_axes(source, target))
    return is_split_in_time(source) and is_split_in_time(target) and not crosses


def _spans_microbatches(op: Operation) -> bool:
    """Whether an op is a reshard that needs every microbatch, or one that is cheaper to do once on their sum."""
    if not isinstance(op, ReshardOp) or _moves_rows(op):
        return False
    source, target = layout_of(op.operands[0]), layout_of(op.results[0])
    return is_split_in_time(source) or is_partial_in_time(source) or is_partial_in_time(target)


def _scatter_early(op: Operation) -> Iterable[Operation]:
    """Moves the part of a reduction that shrinks the shard into the loop, so that only the shard accumulates."""
    source, target = layout_of(op.operands[0]), layout_of(op.results[0])
    time = [axis for axis in source.partial if axis.name == MICROBATCH_AXIS]
    shrinks = source.at == target.at and not set(source.partial).isdisjoint(target.split_axes)
    if not time or not shrinks or target.partial or is_split_in_time(target):
        return ()
    builder = Builder(op)
    op.operands = [builder.reshard(op.operands[0], target.with_partial(time, source.reduction))]
    return builder.emitted


def _refusal(reshard: Operation) -> ShardirError:
    value = reshard.operands[0]
    if is_partial_in_time(layout_of(value)):
        culprit, deed = reshard, "reduces over the batch"
        while pending := [v.owner for v in culprit.operands if is_tensor(v) and is_partial_in_time(layout_of(v))]:
            if not isinstance(pending[0], Operation):
                break
            culprit = pending[0]
    else:
        culprit, deed = reshard, "needs the whole batch"
        while (culprit is reshard or is_view(culprit)) and (use := culprit.results[0].first_use):
            culprit = use.operation
    name = culprit.arg("target", culprit.name) if isinstance(culprit, RuledOp) else culprit.name
    return error_at(
        culprit,
        f"microbatches would change the answer: {name} {deed}, and the forward or backward pass then uses its result; "
        "use microbatches=1, or treat each example on its own, which batch_norm and contrastive losses do not",
    )
