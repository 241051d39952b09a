"""Lowers the ops on quantized tensors to the kernels of bitsandbytes, and to `_scaled_mm`."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, fx

from shardir.backend.lowering.aten import contiguous
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.aten import OPS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import tensor_of
from shardir.interop.dtypes import DTYPES

_FP8_ALIGNMENT = 16
"""cuBLAS needs the inner dim and the columns of an fp8 product to be multiples of this."""
_INT8_ALIGNMENT = 4
"""The same for the inner dim of an int8 product, which bitsandbytes would else compute in fp32."""


@lowering(OPS["dequantize_4bit"])
def _dequantize_4bit(e: Emitter, op: AtenOp) -> Lowered:
    packed, absmax = (e.method("flatten", node) for node in contiguous(e, list(op.operands)))
    shape = list(tensor_of(op.results[0]).shape)
    arguments = op.arg("blocksize"), op.arg("quant_type"), shape, _dtype_of(op)
    return e.call(_kernel_of(op), packed, absmax, *arguments)


@lowering(OPS["dequantize_blockwise"])
def _dequantize_blockwise(e: Emitter, op: AtenOp) -> Lowered:
    operands = contiguous(e, list(op.operands))
    return e.call(_kernel_of(op), *operands, op.arg("blocksize"), _dtype_of(op))


@lowering(OPS["int8_vectorwise_quant"])
def _int8_vectorwise_quant(e: Emitter, op: AtenOp) -> list[fx.Node]:
    results = e.call(_kernel_of(op), contiguous(e, op.operands[0]))
    return [e.item(results, 0), e.item(results, 1)]


@lowering(OPS["int8_linear_matmul"])
def _int8_linear_matmul(e: Emitter, op: AtenOp) -> Lowered:
    more = -tensor_of(op.operands[0]).shape[-1] % _INT8_ALIGNMENT
    return e.call(_kernel_of(op), *(e.call(_padded, each, 0, more) for each in op.operands))


@lowering(OPS["int8_mm_dequant"])
def _int8_mm_dequant(e: Emitter, op: AtenOp) -> Lowered:
    product, rows, columns, *bias = contiguous(e, list(op.operands))
    return e.call(_kernel_of(op), product, rows, columns, _dtype_of(op), *bias)


def _kernel_of(op: AtenOp) -> Any:
    """Returns the op of bitsandbytes that has the name of `op`."""
    try:
        import_module("bitsandbytes")
    except ImportError:
        raise error_at(op, f"{op.name} needs bitsandbytes; pip install bitsandbytes") from None
    return getattr(torch.ops.bitsandbytes, op.name.removeprefix("aten.")).default


def _dtype_of(op: AtenOp) -> torch.dtype:
    return DTYPES[tensor_of(op.results[0]).dtype]


@lowering(OPS["_scaled_mm"])
def _scaled_mm(e: Emitter, op: AtenOp) -> Lowered:
    return e.call(_fp8_product, *op.operands, _dtype_of(op), bool(op.arg("use_fast_accum")))


def _fp8_product(
    left: Tensor, right: Tensor, of_left: Tensor, of_right: Tensor, dtype: torch.dtype, fast: bool
) -> Tensor:
    """Calls `_scaled_mm` on shards of any size and strides, which it pads as the kernel needs."""
    inner, columns = right.shape
    more_inner = -inner % _FP8_ALIGNMENT
    more_columns = -columns % _FP8_ALIGNMENT
    left = _padded(left, 0, more_inner)
    right = _padded(right.t(), more_columns, more_inner).t()
    if of_right.ndim == 2 and (of_left.numel() > 1 or of_right.numel() > 1):
        of_left = of_left.expand(len(left), 1).contiguous()
        of_right = _padded(of_right.expand(1, columns), 0, more_columns)
    product = torch.ops.aten._scaled_mm.default(
        left, right, of_left, of_right, out_dtype=dtype, use_fast_accum=fast
    )
    return product[:, :columns].contiguous()


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Returns a contiguous matrix with more rows and columns, of zeros."""
    if not rows and not columns:
        return matrix.contiguous()
    larger = matrix.new_zeros(matrix.shape[0] + rows, matrix.shape[1] + columns)
    larger[: matrix.shape[0], : matrix.shape[1]] = matrix
    return larger
