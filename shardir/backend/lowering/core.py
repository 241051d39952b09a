"""Lowers the `aten` ops that are the compiler's own, or that differ from ATen's of their name.

Views are among them, since their result's type stands for ATen's arguments. Each becomes the tensor
method that is cheapest to call.
"""

import math
from functools import partial

import torch
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr

from shardir.backend.kernels.norms import rms_norm_gradients, sum_of_squares
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.annotations import LOSSY
from shardir.dialects.aten import OPS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.collectives import CollectiveOp
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import ITEM_SIZES, tensor_of
from shardir.dialects.sizes import is_static
from shardir.interop.dtypes import DTYPES
from shardir.passes.dataflow import consumers


@lowering(OPS["view"])
def _view(e: Emitter, op: AtenOp) -> Lowered:
    e.share(op.results[0], op.operands[0], dense=True)
    shape = tensor_of(op.results[0]).shape
    if shape == tensor_of(op.operands[0]).shape:
        return e[op.operands[0]]
    sizes = shape or [()]  # passed one by one, since a tuple takes twice as long to parse
    return e.method("reshape", e[op.operands[0]], *sizes)


@lowering(OPS["permute"])
def _permute(e: Emitter, op: AtenOp) -> Lowered:
    e.share(op.results[0], op.operands[0], dense=True)
    x = e[op.operands[0]]
    dims = op.arg("dims")
    moved = [place for place, dim in enumerate(dims) if place != dim % len(dims)]
    if len(moved) == 2:
        return e.method("t", x) if len(dims) == 2 else e.method("transpose", x, *moved)
    return e.method("permute", x, *dims) if moved else x


@lowering(OPS["expand"])
def _expand(e: Emitter, op: AtenOp) -> Lowered:
    source = tensor_of(op.operands[0]).shape
    shape = tensor_of(op.results[0]).shape
    e.share(op.results[0], op.operands[0], dense=math.prod(source) == math.prod(shape))
    return e[op.operands[0]] if source == shape else e.method("expand", e[op.operands[0]], *shape)


@lowering(OPS["slice"])
def _slice(e: Emitter, op: AtenOp) -> Lowered:
    e.share(op.results[0], op.operands[0])
    dim = op.arg("dim", 0)
    shape = tensor_of(op.operands[0]).shape
    start = op.arg("start")
    end = op.arg("end")
    step = op.arg("step", 1)
    if not is_static((shape[dim], start, end, step)):
        return e.call(torch.ops.aten.slice.Tensor, op.operands[0], dim, start, end, step)
    bounds = range(shape[dim])[start:end:step]
    if bounds.step == 1 and bounds:
        return e.method("narrow", e[op.operands[0]], dim, bounds.start, len(bounds))
    return e.call(
        torch.ops.aten.slice.Tensor, op.operands[0], dim, bounds.start, bounds.stop, bounds.step
    )


@lowering(OPS["to"])
def _to(e: Emitter, op: AtenOp) -> Lowered:
    (source,) = op.operands
    dtype = tensor_of(op.results[0]).dtype
    if tensor_of(source).dtype == dtype:
        e.share(op.results[0], source, dense=True)
        return e[source]
    if (state := e.destination(op.results[0])) is not None:
        return e.method("copy_", state, source)
    stays_here = not all(isinstance(user, CollectiveOp) for user in consumers(op))
    if LOSSY.get(op, False) and stays_here and not e.eager:
        # Within one kernel, inductor would go on with the digits that the cast is to drop.
        return e.opaque(torch.Tensor.to, source, DTYPES[dtype])
    return e.method("to", e[source], dtype=DTYPES[dtype])


@lowering(OPS["constant"])
def _constant(e: Emitter, op: AtenOp) -> Lowered:
    (shape, dtype, _) = tensor_of(op.results[0])
    value = op.attributes.get("value")
    data = value.data.data if isinstance(value, DenseIntOrFPElementsAttr) else None
    if data is None or len(data) not in (ITEM_SIZES[dtype] * math.prod(shape), ITEM_SIZES[dtype]):
        raise error_at(op, "aten.constant needs a dense 'value' of the result's shape and dtype")
    return e.opaque(partial(_from_bytes, data, shape, DTYPES[dtype], e.env.device))


def _from_bytes(
    data: bytes, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Returns a tensor with the elements in `data`, which has them all, or one for all."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if data:
        flat = torch.frombuffer(
            bytearray(data), dtype=torch.uint8 if dtype == torch.bool else dtype
        )
        tensor.view(-1).copy_(flat)
    return tensor


@lowering(OPS["square_sum"])
def _square_sum(e: Emitter, op: AtenOp) -> Lowered:
    (x,) = op.operands
    (shape, dtype, _) = tensor_of(op.results[0])
    dims = None if "dim" not in op.attributes else sorted(op.signature.dims())
    return e.call(sum_of_squares, x, dims, shape, DTYPES[dtype])


@lowering(OPS["_fused_rms_norm_backward"])
def _rms_norm_backward(e: Emitter, op: AtenOp) -> Lowered:
    is_cuda = e.env.device.type == "cuda"
    kernel = torch.ops.aten._fused_rms_norm_backward.default if is_cuda else rms_norm_gradients
    grad, x, scale, *optional = (e.method("contiguous", e[operand]) for operand in op.operands)
    weight = optional[0] if optional else None
    mask = [bool(wanted) for wanted in op.arg("output_mask")]
    results = e.call(kernel, grad, x, list(op.arg("normalized_shape")), scale, weight, mask)
    return [e.item(results, index) for index, wanted in enumerate(mask) if wanted]
