"""What bitsandbytes must do differently while a model is traced.

Its layers have no hook between their Python and its kernels, so these are patches. None adds any
arithmetic of its own: each puts the library's ops together in a way that a program can split.
"""

import copy
import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from shardir.interop.private.patching import replacing, required
from shardir.interop.private.subclasses import is_from

_ops: Any = torch.ops.bitsandbytes


@contextmanager
def traceable_bitsandbytes(weights: Iterable[object]) -> Generator[None]:
    """Patches bitsandbytes for the block, if any of the model's quantized weights is its own."""
    kinds = ("Params4bit", "Int8Params")
    is_used = any(is_from(weight, "bitsandbytes", kind) for weight in weights for kind in kinds)
    with ExitStack() as stack:
        for owner, name, replacement in _patches(sys.modules["bitsandbytes"]) if is_used else ():
            stack.enter_context(replacing(owner, name, replacement))
        yield


def _patches(library: Any) -> list[tuple[Any, str, Any]]:
    # On a GPU too, the fused product dequantizes and then multiplies, unless there are few rows.
    unfused = required(required(library, "backends").default.ops, "_gemm_4bit_default_impl")
    quantize = required(library.functional, "int8_vectorwise_quant")
    forward_4bit = library.nn.Linear4bit.forward
    return [
        (_ops.gemm_4bit, "default", unfused),
        (library.nn.Linear4bit, "forward", lambda *args: _forward_4bit(forward_4bit, *args)),
        (library.nn.Linear8bitLt, "forward", lambda *args: _forward_8bit(library, *args)),
        (library.functional, "int8_vectorwise_quant", partial(_quantize_inliers, quantize)),
        (_ops, "int8_mixed_scaled_mm", _mixed_product),
    ]


def _forward_4bit(stock: Callable[..., torch.Tensor], layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Runs the stock method on a copy of the layer, whose weight and bias it may change.

    It would cast the bias for good, and repack the weight for some CPUs in evaluation.
    """
    if not layer.compute_type_is_set:
        layer.set_compute_type(x)
        layer.compute_type_is_set = True
    twin = copy.copy(layer)
    twin.support_avx512bf16_for_cpu = False
    if layer.bias is not None:
        vars(twin)["bias"] = layer.bias.to(layer.compute_dtype or x.dtype)
    return stock(twin, x)


def _forward_8bit(library: Any, layer: Any, x: torch.Tensor) -> torch.Tensor:
    """Does `Linear8bitLt.forward`, but moves no tensor between the weight and the layer's state."""
    state = copy.copy(layer.state)
    state.is_training = layer.training
    state.CB = layer.weight.detach()
    if layer.weight.SCB is not None:
        state.SCB = layer.weight.SCB
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    return library.matmul(x, layer.weight, bias=bias, state=state)


def _quantize_inliers(stock: Callable[..., Any], A: torch.Tensor, threshold: float = 0.0) -> Any:
    """Does `int8_vectorwise_quant`, with a mask of the outlier columns in place of their list.

    The list's length would depend on the values.
    """
    if not threshold:
        return stock(A)
    is_outlier = A.abs() >= threshold
    columns = is_outlier.any(0)
    rows, scales, _ = stock(A.masked_fill(is_outlier, 0))
    return rows.masked_fill(columns, 0), scales, columns


def _mixed_product(A: Any, CA: Any, CB: Any, SCA: Any, SCB: Any, columns: Any, bias: Any) -> Any:
    """Does `int8_mixed_scaled_mm` for a mask of outlier columns. It takes that op's arguments."""
    inliers = _ops.int8_scaled_mm.default(CA, CB, SCA, SCB, bias=bias, dtype=A.dtype)
    weight = _ops.int8_vectorwise_dequant.default(CB, SCB).to(A.dtype)
    return inliers.addmm(A.masked_fill(~columns, 0), weight.t()), None
