"""How collectives become nodes. An async op's results stand for a pending transfer until their wait."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from shardir.backend.comm import transfers
from shardir.backend.comm.interface import Comm
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.annotations import MICROBATCH
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.module import body_ops, mesh_of
from shardir.dialects.sizes import Values, evaluate, symbols_in
from shardir.interop.dtypes import DTYPES
from shardir.passes.resharding import collectives_of

_PRODUCTS = (torch.mm, torch.bmm, torch.addmm)


def open_groups(module: ModuleOp, comm: Comm) -> None:
    """Makes every group of the program for all ranks. All must do so, even those that are in none of them."""
    for op in body_ops(module):
        is_message = isinstance(op, ops.SendOp | ops.RecvOp)
        if isinstance(op, ops.CommunicationOp | ExchangeOp) and op.axes and not is_message:
            comm.group(mesh_of(module), op.axes)


def exchanged(e: Emitter, op: ExchangeOp, pending: fx.Node) -> Lowered:
    """The results of an exchange that has started. `pending` is a function that waits, and gives them as a list."""
    return [pending] * len(op.results) if op.is_async else _finish(e, pending, len(op.results))


@lowering(ops.SliceOp)
def _slice(e: Emitter, op: ops.SliceOp) -> Lowered:
    nodes = _finish(e, e.call(_transfer(e, op), list(op.operands)), len(op.results))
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
    return _finish(e, e.call(_transfer(e, op), list(op.operands) or _nothing(e, op)), len(op.results))


@lowering(ops.CommunicationOp)
def _collective(e: Emitter, op: ops.CommunicationOp) -> Lowered:
    nodes: dict[int, fx.Node] = {}
    for batch in _batches(e, op):
        pending = _start(e, op, batch)
        # A rank that gets no result has no `dist.wait` either.
        made = [pending] * len(batch) if op.is_async and op.results else _finish(e, pending, len(batch))
        nodes.update(zip(batch, made, strict=True))
    return [nodes[i] for i in range(len(op.results))]


@lowering(ops.WaitOp)
def _wait(e: Emitter, op: ops.WaitOp) -> Lowered:
    pending = [e[operand] for operand in op.operands]
    results = {node: iter(_finish(e, node, pending.count(node))) for node in dict.fromkeys(pending)}
    return [next(results[node]) for node in pending]


def _batches(e: Emitter, op: ops.CommunicationOp) -> list[list[int]]:
    """The tensors of a bucket that share a buffer. One that costs more to copy than to send alone goes alone."""
    every = range(len(op.changes))
    if len(every) == 1 or isinstance(op, ops.AllReduceOp):
        return [list(every)]
    limit = e.env.comm.group(mesh_of(e.module), op.axes).pack_limit
    sizes = [max(old.bytes, new.bytes) for old, new in op.changes]
    small = [i for i in every if sizes[i] <= limit]
    return ([small] if small else []) + [[i] for i in every if sizes[i] > limit]


def _start(e: Emitter, op: ops.CommunicationOp, batch: Sequence[int]) -> fx.Node:
    transfer = _transfer(e, op, batch)
    if not op.operands:
        return e.call(transfer, _nothing(e, op)[: len(batch)])
    operands = [op.operands[i] for i in batch]
    if len(batch) == 1 and isinstance(op, ops.AllReduceOp | ops.BroadcastOp | ops.SendOp):
        return e.call(transfer, [e.take(operands[0])])
    if isinstance(transfer, transfers.AllReduce) and (placed := _place_products(e, transfer, operands)):
        return e.call(transfer.in_place, *placed)
    into = _destinations(e, op, batch) if isinstance(op, ops.AllGatherOp) else None
    if op.is_async and len(batch) == 1 and op.results:
        e.share(op.results[batch[0]], operands[0])
    return e.call(transfer, operands, into)


def _place_products(
    e: Emitter, transfer: transfers.AllReduce, operands: Sequence[SSAValue]
) -> tuple[fx.Node, fx.Node] | None:
    """A bucket and its views, into which the products that make gradients write directly. The rest are copied."""
    direct = {i: e[v] for i, v in enumerate(operands) if e[v].target in _PRODUCTS and not e[v].kwargs and e.owns(v)}
    if not direct or not e.eager:
        return None
    with e.graph.inserting_before(min(direct.values())):
        buffer = e.call(transfer.bucket.empty, e.env.device)
        views = e.call(transfer.bucket.views, buffer)
        for i, node in direct.items():
            node.update_kwarg("out", e.method("__getitem__", views, i))
    for i, operand in enumerate(operands):
        if i not in direct:
            e.method("copy_", e.method("__getitem__", views, i), operand)
    return buffer, views


def _destinations(e: Emitter, op: ops.CommunicationOp, batch: Sequence[int]) -> list[fx.Node] | None:
    """Memory for the results, if some can be gathered straight into the state that they are stored to."""
    results = [op.results[i] for i in batch]
    found = [e.destination(result, _arrived(result)) for result in results]
    return [node or e.empty(result) for node, result in zip(found, results, strict=True)] if any(found) else None


def _arrived(result: SSAValue) -> SSAValue:
    use = result.first_use
    return use.operation.results[use.index] if use and isinstance(use.operation, ops.WaitOp) else result


def _transfer(e: Emitter, op: ops.CollectiveOp, batch: Sequence[int] | None = None) -> Callable[..., Any]:
    """With symbols, it is planned anew for each of their values, at the first step that has them."""
    collectives, microbatch = collectives_of(op), MICROBATCH.get(op, 0)
    chosen = collectives if batch is None else [collectives[i] for i in batch]
    kind, dtype = transfers.TRANSFERS[type(op)], DTYPES[op.changes[0][0].dtype]
    mesh, rank, comm = mesh_of(e.module), e.rank, e.env.comm
    if not (symbols := symbols_in([microbatch, *(item.source.shape for item in chosen)])):
        return kind(chosen, dtype, mesh.coords(rank, microbatch), comm)

    def plan(values: Values) -> transfers.Transfer:
        sized = [
            item._replace(source=item.source.evaluated(values), target=item.target.evaluated(values)) for item in chosen
        ]
        return kind(sized, dtype, mesh.coords(rank, evaluate(microbatch, values)), comm, chosen[0].axes)

    current = e.symbols.entry(plan, symbols)
    return lambda *arguments: current()(*arguments)


def _nothing(e: Emitter, op: ops.CollectiveOp) -> list[fx.Node]:
    """Stands for the operands on a rank that does not hold them."""
    return [e.call(torch.empty, 0, dtype=DTYPES[op.changes[0][0].dtype], device=e.env.device)] * len(op.changes)


def _finish(e: Emitter, pending: fx.Node, count: int) -> list[fx.Node]:
    return e.unpack(e.method("__call__", pending), count)
