"""Lowers the ops of a mixture of experts.

How many rows a rank's experts get is known only at run time, so no node may assume it.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardir.backend.collectives.routing import Router, sort_locally
from shardir.backend.kernels import experts as kernels
from shardir.backend.lowering.aten import call_kernel
from shardir.backend.lowering.collectives import exchanged
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.annotations import RAGGED
from shardir.dialects.aten import OPS
from shardir.dialects.aten.experts import ids_of
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.routing import CombineOp, DispatchOp, RouteOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import mesh_of


@lowering(RouteOp)
def _route(e: Emitter, op: RouteOp) -> Lowered:
    e.borrow(op.results[1])  # nothing may overwrite the sorted ids, whose counts are remembered
    if not op.axes:
        return e.call(sort_locally, op.ids)
    router = Router(mesh_of(e.module), op.axes, op.expert_dim, e.env.comm, e.env.device)
    return e.call(router, op.ids)


@lowering(DispatchOp)
def _dispatch(e: Emitter, op: DispatchOp) -> Lowered:
    return exchanged(e, op, e.method("dispatch", e[op.route], op.rows))


@lowering(CombineOp)
def _combine(e: Emitter, op: CombineOp) -> Lowered:
    return exchanged(e, op, e.method("combine", e[op.route], op.rows))


@lowering(OPS["expert_mm"])
def _expert_mm(e: Emitter, op: AtenOp) -> Lowered:
    rows, weights, ids, *bias = op.operands
    stack = e.method("transpose", e[weights], 1, 2) if op.arg("transposed") else weights
    kernel = kernels.multiply if op.arg("sorted") else _multiply_unsorted
    return e.opaque(kernel, rows, stack, ids, *bias)


@lowering(OPS["expert_outer"], OPS["expert_sum"])
def _sum_by_expert(e: Emitter, op: AtenOp) -> Lowered:
    experts = tensor_of(op.results[0]).shape[0]
    kernel = kernels.outer if op.name == "aten.expert_outer" else kernels.total
    if not op.arg("sorted"):
        kernel = partial(_sum_unsorted, kernel)
    return e.opaque(kernel, experts, *op.operands)  # as an argument, `experts` may be symbolic


@lowering(OPS["expert_select"])
def _expert_select(e: Emitter, op: AtenOp) -> Lowered:
    return e.opaque(torch.index_select, op.operands[0], 0, ids_of(op))


@lowering(OPS["slice_backward"])
def _slice_backward(e: Emitter, op: AtenOp) -> Lowered:
    """Takes the number of rows from the operand at run time, if the op is ragged.

    Of the ops that may be ragged, this alone is told its result's shape.
    """
    if not RAGGED.is_on(op):
        return call_kernel(e, op)
    bounds = (op.arg(name) for name in ("dim", "start", "end", "step"))
    return e.call(_pad_slice, op.operands[0], tensor_of(op.results[0]).shape[1:], *bounds)


def _pad_slice(rows: Tensor, features: tuple[int, ...], *bounds: int) -> Tensor:
    return torch.ops.aten.slice_backward(rows, (len(rows), *features), *bounds)


def _multiply_unsorted(
    rows: Tensor, weights: Tensor, ids: Tensor, bias: Tensor | None = None
) -> Tensor:
    ids, order = ids.sort(stable=True)
    out = kernels.multiply(rows[order], weights, ids, bias)
    return torch.empty_like(out).index_copy_(0, order, out)


def _sum_unsorted(kernel: Callable[..., Tensor], experts: int, *operands: Tensor) -> Tensor:
    """Sorts all operands by the last one, which has the ids, and then calls `kernel`."""
    order = operands[-1].argsort(stable=True)
    return kernel(experts, *(operand[order] for operand in operands))
