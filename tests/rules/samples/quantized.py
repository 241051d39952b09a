"""The kernels of bitsandbytes, and the product of fp8 matrices."""

import torch

from tests.rules.samples.base import ints, own, real, samples, unit


def functional():
    import bitsandbytes

    return bitsandbytes.functional


def int8(*shape):
    return ints(127, *shape, low=-127).to(torch.int8)


@samples("dequantize_4bit")
def dequantize_4bit():
    for kind, storage in (("nf4", torch.uint8), ("fp4", torch.float32)):
        weight = real(5, 6 * 32).float()
        packed, state = functional().quantize_4bit(weight, None, None, 32, False, kind, storage)
        expected = functional().dequantize_4bit(packed, state)
        operands = [packed.view(5, -1), state.absmax.view(5, 6)]
        yield own("dequantize_4bit", operands, expected, blocksize=32, quant_type=kind)


@samples("dequantize_blockwise")
def dequantize_blockwise():
    codes, state = functional().quantize_blockwise(real(300).float(), blocksize=256)
    expected = functional().dequantize_blockwise(codes, state)
    yield own("dequantize_blockwise", [codes, state.absmax, state.code], expected, blocksize=256)


@samples("int8_vectorwise_quant")
def int8_vectorwise_quant():
    x = real(6, 5).half()
    yield own("int8_vectorwise_quant", [x], *functional().int8_vectorwise_quant(x)[:2])


@samples("int8_linear_matmul")
def int8_linear_matmul():
    x, weight = int8(5, 6), int8(3, 6)
    yield own("int8_linear_matmul", [x, weight], x.int() @ weight.int().T)


@samples("int8_mm_dequant")
def int8_mm_dequant():
    product, rows, columns, bias = int8(6, 5).int(), *(unit(n).float() for n in (6, 5, 5))
    expected = product * rows[:, None] * columns / 127**2
    yield own("int8_mm_dequant", [product, rows, columns], expected)
    yield own("int8_mm_dequant", [product, rows, columns, bias], expected + bias)


@samples("_scaled_mm")
def scaled_mm():
    x, weight = (real(*shape).to(torch.float8_e4m3fn) for shape in ((5, 6), (6, 3)))
    for scales in ((unit(), unit()), (unit(5, 1), unit(1, 3))):
        scales = [scale.float() for scale in scales]
        expected = x.float() @ weight.float() * scales[0] * scales[1]
        yield own("_scaled_mm", [x, weight, *scales], expected)
