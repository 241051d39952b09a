"""Lowers collectives to calls of the transfers in `collectives/transfers/`.

A transfer's call starts it, and gives a function that waits for the results. For an async op, that
function stands for each result until the `dist.wait`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from shardir.backend.collectives import transfers
from shardir.backend.collectives.interface import Comm
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.annotations import MICROBATCH
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.module import body_ops, mesh_of
from shardir.dialects.sizes import Values, evaluate, symbols_in
from shardir.interop.dtypes import DTYPES
from shardir.passes.resharding import collectives_of

_PRODUCTS = (torch.mm, torch.bmm, torch.addmm)
"""The kernels that make gradients of weights, and that can write them straight into a bucket."""


def open_groups(module: ModuleOp, comm: Comm) -> None:
    """Makes every group that the program uses. All ranks must, even those that are in none."""
    for op in body_ops(module):
        is_message = isinstance(op, ops.SendOp | ops.RecvOp)
        if isinstance(op, ops.CommunicationOp | ExchangeOp) and op.axes and not is_message:
            comm.group(mesh_of(module), op.axes)


def exchanged(e: Emitter, op: ExchangeOp, pending: fx.Node) -> Lowered:
    """Returns the results of an exchange that has started, and waits unless the op is async.

    `pending` gives a function that waits, and returns them as a list.
    """
    return [pending] * len(op.results) if op.is_async else finished(e, pending, len(op.results))


@lowering(ops.SliceOp)
def _slice(e: Emitter, op: ops.SliceOp) -> Lowered:
    nodes = finished(e, e.call(_transfer(e, op), list(op.operands)), len(op.results))
    for i, (operand, result) in enumerate(zip(op.operands, op.results, strict=True)):
        if operand.type == result.type:
            e.share(result, operand, dense=True)
        elif any(buffer.owned for buffer in e.memory[operand].buffers):
            nodes[i] = e.method("clone", nodes[i])  # a view would keep the whole temporary alive
        else:
            e.share(result, operand)
    return nodes


@lowering(ops.ToPartialOp)
def _to_partial(e: Emitter, op: ops.ToPartialOp) -> Lowered:
    for operand, result in zip(op.operands, op.results, strict=False):
        if operand.type == result.type:
            e.share(result, operand, dense=True)
    pending = e.call(_transfer(e, op), list(op.operands) or _absent_operands(e, op))
    return finished(e, pending, len(op.results))


@lowering(ops.CommunicationOp)
def _collective(e: Emitter, op: ops.CommunicationOp) -> Lowered:
    nodes: dict[int, fx.Node] = {}
    for batch in _batches(e, op):
        pending = _start(e, op, batch)
        # A rank that gets no result has no `dist.wait` either.
        waits_later = op.is_async and op.results
        made = [pending] * len(batch) if waits_later else finished(e, pending, len(batch))
        nodes.update(zip(batch, made, strict=True))
    return [nodes[i] for i in range(len(op.results))]


@lowering(ops.WaitOp)
def _wait(e: Emitter, op: ops.WaitOp) -> Lowered:
    """Waits once for each transfer, whose results go to the operands that stand for it."""
    pending = [e[operand] for operand in op.operands]
    results = {node: iter(finished(e, node, count)) for node, count in Counter(pending).items()}
    return [next(results[node]) for node in pending]


def _batches(e: Emitter, op: ops.CommunicationOp) -> list[list[int]]:
    """Groups the tensors of a bucket, by their positions, into those that share a buffer.

    A tensor that costs more to copy than to send alone goes alone.
    """
    every = range(len(op.changes))
    if len(every) == 1 or isinstance(op, ops.AllReduceOp):
        return [list(every)]
    limit = e.env.comm.group(mesh_of(e.module), op.axes).pack_limit
    sizes = [max(old.bytes, new.bytes) for old, new in op.changes]
    small = [i for i in every if sizes[i] <= limit]
    alone = [[i] for i in every if sizes[i] > limit]
    return [small, *alone] if small else alone


def _start(e: Emitter, op: ops.CommunicationOp, batch: Sequence[int]) -> fx.Node:
    """Emits the start of the transfer of one batch, and returns the node that can wait for it."""
    transfer = _transfer(e, op, batch)
    if not op.operands:
        return e.call(transfer, _absent_operands(e, op)[: len(batch)])
    operands = [op.operands[i] for i in batch]
    if len(batch) == 1 and isinstance(op, ops.AllReduceOp | ops.BroadcastOp | ops.SendOp):
        return e.call(transfer, [e.take(operands[0])])  # these work in the operand's own memory
    if isinstance(transfer, transfers.AllReduce) and (
        placed := _place_products(e, transfer, operands)
    ):
        return e.call(transfer.in_place, *placed)
    into = _destinations(e, op, batch) if isinstance(op, ops.AllGatherOp) else None
    if op.is_async and len(batch) == 1 and op.results:
        e.share(op.results[batch[0]], operands[0])  # it may be sent from its own memory
    return e.call(transfer, operands, into)


def _place_products(
    e: Emitter, transfer: transfers.AllReduce, operands: Sequence[SSAValue]
) -> tuple[fx.Node, fx.Node] | None:
    """Has the products among the operands write straight into the bucket, and copies the rest.

    Returns the nodes of the bucket and of its views, or None if no product can do so.
    """
    direct = {i: e[operand] for i, operand in enumerate(operands) if _may_redirect(e, operand)}
    if not direct or not e.eager:
        return None
    with e.graph.inserting_before(min(direct.values())):
        buffer = e.call(transfer.bucket.empty, e.env.device)
        views = e.call(transfer.bucket.views, buffer)
        for i, node in direct.items():
            node.update_kwarg("out", e.item(views, i))
    for i, operand in enumerate(operands):
        if i not in direct:
            e.method("copy_", e.item(views, i), operand)
    return buffer, views


def _may_redirect(e: Emitter, operand: SSAValue) -> bool:
    """Whether the node that makes `operand` is a product that can be given an `out=`."""
    node = e[operand]
    return node.target in _PRODUCTS and not node.kwargs and e.owns(operand)


def _destinations(
    e: Emitter, op: ops.CommunicationOp, batch: Sequence[int]
) -> list[fx.Node] | None:
    """Returns memory for a gather's results, if some can go straight into their state."""
    results = [op.results[i] for i in batch]
    states = [e.destination(result, arrived(result)) for result in results]
    if not any(states):
        return None
    return [state or e.empty(result) for state, result in zip(states, results, strict=True)]


def arrived(result: SSAValue) -> SSAValue:
    """Returns the value that a result becomes at its `dist.wait`, or itself if it has none."""
    use = result.first_use
    if use and isinstance(use.operation, ops.WaitOp):
        return use.operation.results[use.index]
    return result


def _transfer(
    e: Emitter, op: ops.CollectiveOp, batch: Sequence[int] | None = None
) -> Callable[..., Any]:
    """Returns the transfer for a batch of the op's tensors, by default all.

    With symbols, it is planned anew for each of their values, at the first step that has them.
    """
    collectives = collectives_of(op)
    microbatch = MICROBATCH.get(op, 0)
    chosen = collectives if batch is None else [collectives[i] for i in batch]
    kind = transfers.TRANSFERS[type(op)]
    dtype = DTYPES[op.changes[0][0].dtype]
    mesh = mesh_of(e.module)
    rank = e.rank
    comm = e.env.comm
    if not (symbols := symbols_in([microbatch, *(item.source.shape for item in chosen)])):
        return kind(chosen, dtype, mesh.coords(rank, microbatch), comm)

    def plan(values: Values) -> transfers.Transfer:
        sized = [
            item._replace(
                source=item.source.evaluated(values), target=item.target.evaluated(values)
            )
            for item in chosen
        ]
        coords = mesh.coords(rank, evaluate(microbatch, values))
        return kind(sized, dtype, coords, comm, chosen[0].axes)

    current = e.symbols.derived(plan, symbols)
    return lambda *arguments: current()(*arguments)


def _absent_operands(e: Emitter, op: ops.CollectiveOp) -> list[fx.Node]:
    """Returns empty tensors, which stand for the operands on a rank that does not hold them."""
    dtype = DTYPES[op.changes[0][0].dtype]
    return [e.call(torch.empty, 0, dtype=dtype, device=e.env.device)] * len(op.changes)


def finished(e: Emitter, pending: fx.Node, count: int) -> list[fx.Node]:
    """Emits the wait for a transfer, and returns the nodes of its `count` results."""
    return e.unpack(e.method("__call__", pending), count)
