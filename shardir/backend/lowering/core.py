"""The ops that are the compiler's own, or whose meaning differs from the ATen op of their name."""

import math
from functools import partial

import torch
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr

from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.aten import OPS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import ITEM_SIZES, tensor_of
from shardir.dialects.sizes import is_static
from shardir.interop.dtypes import DTYPES


@lowering(OPS["view"])
def _view(e: Emitter, op: AtenOp) -> Lowered:
    e.share(op.results[0], op.operands[0], dense=True)
    shape = tensor_of(op.results[0]).shape
    if shape == tensor_of(op.operands[0]).shape:
        return e[op.operands[0]]
    return e.method("reshape", e[op.operands[0]], *(shape or [()]))  # a tuple takes twice as long to parse


@lowering(OPS["permute"])
def _permute(e: Emitter, op: AtenOp) -> Lowered:
    e.share(op.results[0], op.operands[0], dense=True)
    x, dims = e[op.operands[0]], op.arg("dims")
    moved = [place for place, dim in enumerate(dims) if place != dim % len(dims)]
    if len(moved) == 2:
        return e.method("t", x) if len(dims) == 2 else e.method("transpose", x, *moved)
    return e.method("permute", x, *dims) if moved else x


@lowering(OPS["expand"])
def _expand(e: Emitter, op: AtenOp) -> Lowered:
    source, shape = tensor_of(op.operands[0]).shape, tensor_of(op.results[0]).shape
    e.share(op.results[0], op.operands[0], dense=math.prod(source) == math.prod(shape))
    return e[op.operands[0]] if source == shape else e.method("expand", e[op.operands[0]], *shape)


@lowering(OPS["slice"])
def _slice(e: Emitter, op: AtenOp) -> Lowered:
    e.share(op.results[0], op.operands[0])
    dim, shape = op.arg("dim", 0), tensor_of(op.operands[0]).shape
    start, end, step = op.arg("start"), op.arg("end"), op.arg("step", 1)
    if not is_static((shape[dim], start, end, step)):
        return e.call(torch.ops.aten.slice.Tensor, op.operands[0], dim, start, end, step)
    bounds = range(shape[dim])[start:end:step]
    if bounds.step == 1 and bounds:
        return e.method("narrow", e[op.operands[0]], dim, bounds.start, len(bounds))
    return e.call(torch.ops.aten.slice.Tensor, op.operands[0], dim, bounds.start, bounds.stop, bounds.step)


@lowering(OPS["to"])
def _to(e: Emitter, op: AtenOp) -> Lowered:
    (source,), dtype = op.operands, tensor_of(op.results[0]).dtype
    if tensor_of(source).dtype == dtype:
        e.share(op.results[0], source, dense=True)
        return e[source]
    if (state := e.destination(op.results[0])) is not None:
        return e.method("copy_", state, source)
    return e.method("to", e[source], dtype=DTYPES[dtype])


@lowering(OPS["constant"])
def _constant(e: Emitter, op: AtenOp) -> Lowered:
    (shape, dtype, _), value = tensor_of(op.results[0]), op.attributes.get("value")
    data = value.data.data if isinstance(value, DenseIntOrFPElementsAttr) else None
    if data is None or len(data) not in (ITEM_SIZES[dtype] * math.prod(shape), ITEM_SIZES[dtype]):
        raise error_at(op, "aten.constant needs a dense 'value' of the result's shape and dtype")
    return e.opaque(partial(_from_bytes, data, shape, DTYPES[dtype], e.env.device))


def _from_bytes(data: bytes, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if data:
        flat = torch.frombuffer(bytearray(data), dtype=torch.uint8 if dtype == torch.bool else dtype)
        tensor.view(-1).copy_(flat)
    return tensor


@lowering(OPS["square_sum"])
def _square_sum(e: Emitter, op: AtenOp) -> Lowered:
    (x,), (shape, dtype, _) = op.operands, tensor_of(op.results[0])
    dims = None if "dim" not in op.attributes else sorted(op.signature.dims())
    return e.call(_sum_of_squares, x, dims, shape, DTYPES[dtype])


def _sum_of_squares(
    x: torch.Tensor, dims: list[int] | None, shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    x = x.abs() if x.is_complex() else x
    if x.is_cuda and x.is_floating_point() and x.dtype.itemsize <= dtype.itemsize:
        return torch.linalg.vector_norm(x, 2, dims, dtype=dtype).square().reshape(shape)
    # The CPU's norm adds up term by term, which loses digits on a large tensor. Its sum does not.
    x = x.to(dtype)
    return (x * x).sum(dims).reshape(shape)


@lowering(OPS["_fused_rms_norm_backward"])
def _rms_norm_backward(e: Emitter, op: AtenOp) -> Lowered:
    kernel = torch.ops.aten._fused_rms_norm_backward.default if e.env.device.type == "cuda" else _rms_norm_gradients
    grad, x, scale, *weight = (e.method("contiguous", e[operand]) for operand in op.operands)
    mask = [bool(wanted) for wanted in op.arg("output_mask")]
    results = e.call(kernel, grad, x, list(op.arg("normalized_shape")), scale, weight[0] if weight else None, mask)
    return [e.method("__getitem__", results, index) for index, wanted in enumerate(mask) if wanted]


def _rms_norm_gradients(
    grad: torch.Tensor,
    x: torch.Tensor,
    shape: list[int],
    scale: torch.Tensor,
    weight: torch.Tensor | None,
    mask: list[bool],
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Torch has this kernel only for CUDA."""
    size, dtype = math.prod(shape), torch.promote_types(x.dtype, torch.float32)
    scale, rows = scale.reshape(-1, 1).to(dtype), grad.reshape(-1, size).to(dtype)
    gains = rows.new_ones(size) if weight is None else weight.reshape(size).to(dtype)
    normed = x.reshape(-1, size) * scale
    products = rows * normed
    weight_grad = products.sum(0).view(shape).to(weight.dtype) if mask[1] and weight is not None else None
    pull = products.mv(gains).unsqueeze(1)
    return (rows * gains).addcmul_(normed, pull, value=-1 / size).mul_(scale).view(x.shape).to(x.dtype), weight_grad
