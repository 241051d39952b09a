"""The pass that merges collectives into buckets, starts them early and awaits them late."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from shardir.dialects.annotations import LAYOUTS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.attributes import to_attr
from shardir.dialects.blocks.repetition import Repetition
from shardir.dialects.builder import Builder, erase
from shardir.dialects.dist.collectives import CommunicationOp, RecvOp, SendOp, WaitOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.schedule import is_body
from shardir.dialects.module import steps_of
from shardir.dialects.offload import offloaded
from shardir.dialects.settings import options_of
from shardir.passes.cost import cluster_of
from shardir.passes.overlapping.buckets import Bucket, Limits, Wait
from shardir.passes.overlapping.early import (
    delay_weight_gradients,
    hoist_collectives,
)
from shardir.passes.overlapping.exchanges import hide_exchanges
from shardir.passes.overlapping.late import Item, place_waits
from shardir.passes.overlapping.prefetch import prefetch_state, state_gathers
from shardir.passes.overlapping.shrinking import order_within
from shardir.support.errors import ShardirError


@dataclass(frozen=True)
class Overlap(ModulePass):
    """Merges collectives into buckets, starts them early and waits for them late.

    Needs `lower-reshard`. Gradients are reduced while the backward pass goes on, ZeRO-3 gathers the
    next weights while it computes with these, and scalars travel with their neighbours. A function
    that already has a bucket or an async op is left alone. `bucket_bytes` is the largest bucket,
    which by default follows the model's size, up to 32 MiB. `in_flight_bytes` bounds the memory of
    prefetched weights, and that of buffers not yet awaited: by default about one layer's weights.
    Both shrink if the predicted peak would exceed `memory_limit`.

    An exchange, such as that of tokens with their experts, is hidden behind independent ops of the
    module around it.
    """

    name = "overlap"

    bucket_bytes: int | None = None
    in_flight_bytes: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if min(self.bucket_bytes or 0, self.in_flight_bytes or 0) < 0:
            raise ShardirError("overlap: bucket_bytes and in_flight_bytes cannot be negative")
        for function in steps_of(op):
            if is_body(function):
                _receive_early(function)
            hide_exchanges(function.body.block, cluster_of(op))
        functions = [
            function
            for function in steps_of(op)
            if not is_body(function) and _is_untouched(list(function.body.block.ops))
        ]
        # What is yet to be offloaded would count towards the peak.
        limit = None if offloaded(op) else options_of(op).memory_limit
        order_within(op, functions, limit, partial(self._order, functions, offloaded(op)))

    def _order(self, functions: Sequence[FuncOp], on_host: Container[str], share: float) -> None:
        """Orders each function, with `share` of the usual bytes in flight."""
        for function in functions:
            ops = list(function.body.block.ops)
            repetition = Repetition(function.body.block)
            _update_in_order_of_arrival(repetition)
            limits = Limits(ops, repetition, self.bucket_bytes, self.in_flight_bytes, share)
            ops = delay_weight_gradients(ops)
            gathers = state_gathers(function)
            ops = hoist_collectives(ops, gathers, limits, "weights" not in on_host)
            items = prefetch_state(ops, gathers, limits)
            _rewrite(function.body.block, place_waits(items, limits))


def _update_in_order_of_arrival(repetition: Repetition) -> None:
    """Has the loops of the update begin with the last layer, whose gradients are reduced first."""
    for loop in repetition.loops:
        draws = any(isinstance(op, AtenOp) and op.is_random for op in loop.ops)
        if phase_of(loop.begin) == Phase.UPDATE and not loop.carries and not draws:
            loop.begin.attributes["reversed"] = to_attr(True)


def _is_untouched(ops: Sequence[Operation]) -> bool:
    """Returns whether there are collectives, and nobody has ordered them yet."""
    collectives = [op for op in ops if isinstance(op, CommunicationOp)]
    if not collectives:
        return False
    if any(len(op.results) != 1 or op.is_async or LAYOUTS.is_on(op) for op in collectives):
        return False
    sends = (op for op in ops if isinstance(op, SendOp))
    return all(op.next_op is not None and op.results[0] in op.next_op.operands for op in sends)


def _receive_early(body: FuncOp) -> None:
    """Makes the receives in the body of a pipeline's loop async.

    The schedule then posts each when its data is made, and waits when the data is needed.
    """
    for op in list(body.body.block.ops):
        if isinstance(op, RecvOp) and not op.is_async:
            assert op.next_op is not None
            _wait_before(op.next_op, op)


def _rewrite(block: Block, order: Sequence[Item]) -> None:
    """Puts the block's ops in `order`.

    A bucket that is waited for at once becomes a blocking collective.
    """
    blocking = {
        item
        for item, following in pairwise(order)
        if isinstance(item, Bucket) and following == Wait(item)
    }
    buckets = (item for item in order if isinstance(item, Bucket))
    if all(bucket in blocking and len(bucket.members) == 1 for bucket in buckets):
        return  # nothing would be merged or overlapped
    started: dict[Bucket, CommunicationOp] = {}
    end = block.last_op
    assert end is not None
    for item in order[:-1]:
        if isinstance(item, Operation):
            item.detach()
            block.insert_op_before(item, end)
        elif isinstance(item, Bucket):
            started[item] = _merge(item.members, end)
        elif item.bucket not in blocking:
            _wait_before(end, started[item.bucket])


def _merge(members: Sequence[CommunicationOp], before: Operation) -> CommunicationOp:
    """Replaces the members of a bucket by one collective, which goes before the op `before`."""
    largest = max(members, key=lambda op: op.changes[0][0].bytes)
    operands = [op.operands[0] for op in members]
    types = [op.results[0].type for op in members]
    merged = Builder(before, like=largest).insert(largest.build(operands, types))
    merged.attributes = largest.attributes | merged.attributes
    for member, result in zip(members, merged.results, strict=True):
        result.name_hint = member.results[0].name_hint
        erase(member, [result])
    return merged


def _wait_before(before: Operation, start: CommunicationOp) -> None:
    """Makes `start` async, and has its users read the results of a new `dist.wait`."""
    start.make_async()
    wait = Builder(before, like=start).insert(WaitOp.build(start.results, start.result_types))
    for pending, arrived in zip(start.results, wait.results, strict=True):
        pending.replace_uses_with_if(arrived, lambda use: use.operation is not wait)
