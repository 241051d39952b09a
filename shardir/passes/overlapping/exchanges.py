"""Finding work that hides an exchange.

A shared expert can run while tokens travel, and weight gradients while the tokens' gradients do.
"""

from collections.abc import Iterator, Sequence

from xdsl.ir import Block, Operation

from shardir.dialects.aten.op import AtenOp, RuledOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.collectives import CollectiveOp, MessageOp, WaitOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.origin import origin_of
from shardir.dialects.dist.state import LoadOp
from shardir.options.cluster import Cluster
from shardir.passes.cost.communication import exchange_cost
from shardir.passes.cost.compute import op_seconds
from shardir.passes.dataflow import backward_slice


def hide_exchanges(block: Block, cluster: Cluster) -> None:
    """Starts each blocking exchange as early as it can, and awaits it after enough other work."""
    for window in list(_windows(list(block.ops))):
        following = window[-1].next_op
        assert following is not None
        order = _reordered(window, cluster)
        for op in window:
            op.detach()
        block.insert_ops_before([op for op, _ in order], following)
        for op, awaited in order:
            if awaited is not None:
                _wait_after(op, awaited)


def _windows(ops: Sequence[Operation]) -> Iterator[list[Operation]]:
    """Yields the runs of ops that may be reordered: of one phase, in an exchange's parent module.

    From further away, an op would keep its tensors alive for long.
    """
    end = 0
    for index, op in enumerate(ops):
        if index >= end and _is_blocking(op):
            start = stop = index
            while start > end and _is_near(ops[start - 1], op):
                start -= 1
            while _is_near(ops[stop], op):
                stop += 1
            end = stop
            yield list(ops[start:end])


def _is_blocking(op: Operation) -> bool:
    return isinstance(op, ExchangeOp) and op.MAY_BE_ASYNC and not op.is_async and bool(op.axes)


def _is_near(op: Operation, exchange: Operation) -> bool:
    """Returns whether `op` may be moved, and belongs in the window of `exchange`."""
    if not isinstance(op, RuledOp | LoadOp | CollectiveOp | ExchangeOp):
        return False
    if isinstance(op, MessageOp | WaitOp):
        return False
    if (isinstance(op, AtenOp) and op.is_random) or op.arg("async"):
        return False
    own = origin_of(op)
    other = origin_of(exchange)
    parent = other.module.rpartition(".")[0]
    is_inside_parent = not parent or f"{own.module}.".startswith(f"{parent}.")
    return own.phase == other.phase and is_inside_parent


def _reordered(
    window: Sequence[Operation], cluster: Cluster
) -> list[tuple[Operation, ExchangeOp | None]]:
    """Returns the ops in their new order, each with the exchange to wait for after it, if any."""
    left: dict[Operation, None] = dict.fromkeys(window)  # an ordered set
    order: dict[Operation, ExchangeOp | None] = {}

    def place(op: Operation) -> None:
        del left[op]
        order[op] = None

    for exchange in (op for op in window if isinstance(op, ExchangeOp) and _is_blocking(op)):
        for op in backward_slice([exchange], list(left)):
            place(op)
        exposed_seconds = sum(exchange_cost(exchange, cluster))
        filler = None  # the last op that computes while the exchange is under way
        for op in list(left):
            sources = [value.owner for value in op.operands]
            is_ready = exchange not in sources and left.keys().isdisjoint(sources)
            if exposed_seconds > 0 and is_ready and not isinstance(op, ExchangeOp):
                place(op)
                if isinstance(op, AtenOp) and not op.definition.view:
                    exposed_seconds -= op_seconds(op, cluster)
                    filler = op
        if filler is not None:
            order[filler] = exchange
    return [*order.items(), *left.items()]


def _wait_after(op: Operation, exchange: ExchangeOp) -> None:
    """Makes `exchange` async, and has its users read the results of a `dist.wait` after `op`."""
    assert op.next_op is not None
    exchange.make_async()
    wait = Builder(op.next_op, like=exchange).insert(WaitOp.on(exchange))
    for pending, arrived in zip(exchange.results, wait.results, strict=True):
        pending.replace_uses_with_if(arrived, lambda use: use.operation is not wait)
