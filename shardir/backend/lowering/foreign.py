"""Lowers `aten.call`, which names a kernel that the dialect does not know, such as a custom op."""

from functools import partial

import torch
from xdsl.ir import SSAValue

from shardir.backend.lowering.aten import contiguous, result_nodes
from shardir.backend.lowering.auxiliary import stays_between_kernels
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.backend.lowering.randomness import emit_random_op
from shardir.backend.lowering.schemas import kernel_call_of
from shardir.dialects.aten.op import CallOp
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import tensor_of
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.kernels import schema_of


@lowering(CallOp)
def _foreign(e: Emitter, op: CallOp) -> Lowered:
    if op.is_random:
        return emit_random_op(e, op)
    call = kernel_call_of(op, e.env.device)
    for result in op.results:
        e.borrow(result, *op.operands)  # it may be a view of an operand, or a tensor that is kept
    args = contiguous(e, call.args)
    returns_view = any(result.alias_info for result in schema_of(call.overload).returns)
    if returns_view and args and isinstance(call.args[0], SSAValue):
        # `as_strided` and its kind count from the start of the storage.
        args[0] = e.method("clone", args[0])
    nodes = result_nodes(e, op, call.overload, e.call(call.overload, *args, **call.kwargs))
    for node, result in zip(nodes, op.results, strict=True):
        if not stays_between_kernels(result, e.module):
            e.call(partial(_check_type, op, result.index), node, tensor_of(result).shape)
    return nodes


def _check_type(
    op: CallOp, index: int, tensor: torch.Tensor | None, shape: tuple[int, ...]
) -> None:
    """Raises if a kernel's result does not have the type that the program declares.

    Later kernels trust those types, and the verifier cannot check them for this op. Only the first
    result's dtype is compared, since that of an auxiliary result may differ between devices.
    """
    if tensor is None:
        return
    if tensor.shape != shape:
        shapes = f"{list(tensor.shape)}, not {list(shape)}"
        raise error_at(op, f"{op.arg('target')} gave the shape {shapes}")
    if index == 0 and tensor.dtype != (dtype := DTYPES[tensor_of(op.results[0]).dtype]):
        raise error_at(op, f"{op.arg('target')} gave the dtype {tensor.dtype}, not {dtype}")
