"""Imports the kernels of bitsandbytes and the fp8 product as the ops that have their rules."""

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from shardir.dialects.dist.types import Tensor, tensor_of, tensor_type
from shardir.frontend.importer.core import CoreBuilder, shape_of
from shardir.frontend.importer.rewrites import Args, rewrite
from shardir.interop.quantized import rows_of_blocks


@rewrite("bitsandbytes.dequantize_4bit.default")
def _dequantize_4bit(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue | None:
    """Views the flat operands as matrices, which undoes the views that made them from the state."""
    blocksize = args["blocksize"]
    rows = rows_of_blocks(out.shape, blocksize)
    if rows is None:
        return None
    packed, absmax = (
        b.view(value, (rows, math.prod(shape_of(value)) // rows))
        for value in (args["A"], args["absmax"])
    )
    shape = rows, math.prod(out.shape) // rows
    attributes = {"blocksize": blocksize, "quant_type": args["quant_type"]}
    matrix = b.aten("dequantize_4bit", packed, absmax, shape=shape, dtype=out.dtype, **attributes)
    return b.view(matrix, out.shape)


@rewrite("bitsandbytes.dequantize_blockwise.default")
def _dequantize_blockwise(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    operands = args["A"], args["absmax"], args["code"]
    return b.aten("dequantize_blockwise", *operands, dtype=out.dtype, blocksize=args["blocksize"])


@rewrite("bitsandbytes.int8_vectorwise_quant")
def _int8_vectorwise_quant(b: CoreBuilder, args: Args, *outs: Tensor) -> Sequence[SSAValue] | None:
    if args["threshold"] or len(shape_of(args["A"])) != 2:
        return None
    return b.op("int8_vectorwise_quant", [args["A"]], [tensor_type(*out) for out in outs])


@rewrite("bitsandbytes.int8_scaled_mm")
def _int8_scaled_mm(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue | None:
    """Imports the library's own two steps, so that a split product is summed exactly, in int32."""
    if len(out.shape) != 2:
        return None
    product = b.aten("int8_linear_matmul", args["A"], args["B"], shape=out.shape, dtype="i32")
    operands = filter(None, (args["row_stats"], args["col_stats"], args["bias"]))
    return b.aten("int8_mm_dequant", product, *operands, dtype=out.dtype)


@rewrite("bitsandbytes.int8_vectorwise_dequant")
def _int8_vectorwise_dequant(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue:
    """The library has no kernel for this op, and defines it as these two products."""
    scales = b.view(args["stats"], (math.prod(shape_of(args["stats"])), 1))
    return b.aten("mul", b.aten("mul", b.cast(args["A"], out.dtype), scales), other=1 / 127)


@rewrite("_scaled_mm.default")
def _scaled_mm(b: CoreBuilder, args: Args, out: Tensor) -> SSAValue | None:
    scales = args["scale_a"], args["scale_b"]
    if args["scale_result"] or not _are_by_tensor_or_by_row(scales, out):
        return None
    fast = {"use_fast_accum": True} if args["use_fast_accum"] else {}
    operands = args["self"], args["mat2"], *scales
    product = b.aten("_scaled_mm", *operands, shape=out.shape, dtype=out.dtype, **fast)
    return b.aten("add", product, b.cast(args["bias"], out.dtype)) if args["bias"] else product


def _are_by_tensor_or_by_row(scales: Sequence[SSAValue], out: Tensor) -> bool:
    """Returns whether an fp8 product's scales are of these two kinds, and not by block."""
    rows, columns = out.shape
    shapes = [shape_of(scale) for scale in scales]
    is_by_tensor = all(shape in ((), (1,), (1, 1)) for shape in shapes)
    is_plain = all(tensor_of(scale).dtype == "f32" for scale in scales)
    return is_plain and (is_by_tensor or shapes == [(rows, 1), (1, columns)])
