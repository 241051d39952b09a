"""Work that hides an exchange: a shared expert while tokens travel, or weight gradients while their gradients do."""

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


def hide_exchanges(block: Block, cluster: Cluster) -> None:
    """Starts each blocking exchange as early as it can, and waits for it after enough other work."""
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
    """The runs of ops that may be reordered: those of one phase, in the module around an exchange's.

    From further away, an op would keep its tensors alive for long.
    """
    end = 0
    for index, op in enumerate(ops):
        if index >= end and _is_blocking(op):
            start, stop = index, index
            while start > end and _is_near(ops[start - 1], op):
                start -= 1
            while _is_near(ops[stop], op):
                stop += 1
            end = stop
            yield list(ops[start:end])


def _is_blocking(op: Operation) -> bool:
    return isinstance(op, ExchangeOp) and op.MAY_BE_ASYNC and not op.is_async and bool(op.axes)


def _is_near(op: Operation, exchange: Operation) -> bool:
    if not isinstance(op, RuledOp | LoadOp | CollectiveOp | ExchangeOp) or isinstance(
        op, MessageOp | WaitOp
    ):
        return False
    if (isinstance(op, AtenOp) and op.is_random) or op.arg("async"):
        return False
    own, other = origin_of(op), origin_of(exchange)
    parent = other.module.rpartition(".")[0]
    return own.phase == other.phase and (not parent or f"{own.module}.".startswith(f"{parent}."))


def _reordered(
    window: Sequence[Operation], cluster: Cluster
) -> list[tuple[Operation, ExchangeOp | None]]:
    """The ops in their new order, each with the exchange that is to be waited for after it."""
    left, order = dict.fromkeys(window), dict[Operation, ExchangeOp | None]()

    def place(op: Operation) -> None:
        del left[op]
        order[op] = None

    for exchange in (op for op in window if isinstance(op, ExchangeOp) and _is_blocking(op)):
        for op in _needed_for(exchange, list(left)):
            place(op)
        exposed, filler = sum(exchange_cost(exchange, cluster)), None
        for op in list(left):
            sources = [value.owner for value in op.operands]
            is_ready = exchange not in sources and left.keys().isdisjoint(sources)
            if exposed > 0 and is_ready and not isinstance(op, ExchangeOp):
                place(op)
                if isinstance(op, AtenOp) and not op.definition.view:
                    exposed, filler = exposed - op_seconds(op, cluster), op
        if filler is not None:
            order[filler] = exchange
    return [*order.items(), *left.items()]


def _needed_for(op: Operation, ops: Sequence[Operation]) -> list[Operation]:
    """`op` and those of `ops` that it depends on, in order."""
    found = {op}
    for other in reversed(ops):
        if other in found:
            found.update(
                value.owner for value in other.operands if isinstance(value.owner, Operation)
            )
    return [other for other in ops if other in found]


def _wait_after(op: Operation, exchange: ExchangeOp) -> None:
    assert op.next_op is not None
    exchange.make_async()
    wait = Builder(op.next_op, like=exchange).insert(WaitOp.on(exchange))
    for pending, arrived in zip(exchange.results, wait.results, strict=True):
        pending.replace_uses_with_if(arrived, lambda use: use.operation is not wait)
