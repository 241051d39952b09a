"""CUDA's product of fp8 matrices, and the kernels of bitsandbytes, which are its CPU's here."""

import sys
from functools import partial
from types import ModuleType

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.emulated_gpu.cuda_kernels import register
from tests.emulated_gpu.native import host

_OF_BITSANDBYTES = (
    "quantize_4bit",
    "dequantize_4bit",
    "quantize_blockwise",
    "dequantize_blockwise",
    "int8_vectorwise_quant",
    "int8_linear_matmul",
    "int8_mm_dequant",
    "optimizer_update_32bit",
    "optimizer_update_8bit_blockwise",
)
_TAKE_ANY_STRIDES = ("quantize_4bit", "quantize_blockwise", "int8_vectorwise_quant")
_library = torch.library.Library("bitsandbytes", "IMPL", "CUDA")


def _on_host(name, *arguments):
    """The real kernels take addresses, so they need one device and contiguous tensors."""
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    (device,) = {tensor.device for tensor in tensors}
    assert name in _TAKE_ANY_STRIDES or all(tensor.is_contiguous() for tensor in tensors)
    results = getattr(torch.ops.bitsandbytes, name)(*tree_map_only(torch.Tensor, host, arguments))
    return tree_map_only(torch.Tensor, lambda x: x.to(device, non_blocking=True), results)


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, fast=False):
    """With the conditions of cuBLAS."""
    assert all(x.is_cuda for x in (a, b, scale_a, scale_b)), "Expected all tensors on one device"
    assert a.stride(1) == 1 and b.stride(0) == 1, "Only row-major by column-major is supported"
    assert not (b.shape[0] % 16 or b.shape[1] % 16), "mat2's sizes must be divisible by 16"
    assert torch.float8_e4m3fn in (a.dtype, b.dtype), "Two Float8_e5m2 matrices are not supported"
    if scale_a.numel() > 1 or scale_b.numel() > 1:
        assert (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1])), "Invalid scaling"
        assert scale_a.is_contiguous() and scale_b.is_contiguous(), "Scales must be contiguous"
    with torch.autocast("cuda", enabled=False):
        product = a.float() @ b.float() * scale_a * scale_b
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


def install():
    register("_scaled_mm", _scaled_mm)
    # The library's own module would look for a driver.
    name = "bitsandbytes.backends.cuda.ops"
    sys.modules[name] = ModuleType(name)
    for name in _OF_BITSANDBYTES:
        _library.impl(name, partial(_on_host, name))
