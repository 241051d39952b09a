"""Making ops that torch splits up differently on CUDA become the plain ops of the CPU.

Torch makes that choice above autograd, where no public hook sees it. CUDA's fused kernels have no
sharding rules, and the compiler fuses the plain ops again after it has sharded them.
"""

import warnings
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import _scoped_library

from shardir.interop.private.composites import composite
from shardir.interop.private.op_schemas import find_op

_C: Any = torch._C
aten: Any = torch.ops.aten


@contextmanager
def portable_ops() -> Generator[None]:
    """In this block, CUDA tensors take the plain ops.

    cuDNN is off, so that batch norm, RNNs and grid sampling do too.
    """
    had_cudnn = _C._get_cudnn_enabled()
    with _scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for name, plain in _PLAIN.items():
                if op := find_op(f"aten.{name}"):
                    library.impl(op, plain, "AutogradCUDA")
        _C._set_cudnn_enabled(False)
        try:
            yield
        finally:
            _C._set_cudnn_enabled(had_cudnn)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """Draws as the CPU does, since `rng="exact"` promises the CPU's numbers on every device."""
    if not train or not 0 < p < 1 or not x.numel():
        return composite(aten.dropout.default, x, p, train)
    return x * aten.div_.Scalar(torch.empty_like(x).bernoulli_(1 - p), 1 - p)


def _cast_first(op: Any, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Runs a softmax after a cast of its own. CUDA's would take fp16 and give fp32 in one op."""
    return composite(op, x if dtype is None else x.to(dtype), dim)


def _widened_product(left: Tensor, right: Tensor, out_dtype: torch.dtype) -> Tensor:
    return left.to(out_dtype) @ right.to(out_dtype)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the new hidden state and cell, and a workspace that nothing reads."""
    gates = _biased(of_input, input_bias) + _biased(of_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the new hidden state, and a workspace that nothing reads."""
    input_reset, input_keep, input_new = _biased(of_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(of_hidden, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (hidden - new) * (input_keep + hidden_keep).sigmoid() + new, of_input


def _never(*_: object) -> bool:
    return False


_PLAIN: dict[str, Callable[..., Any]] = {
    "_fused_rms_norm": partial(composite, aten._fused_rms_norm.default),
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_use_cudnn_ctc_loss": _never,
    "_use_cudnn_ctc_loss.Tensor": _never,
    "_use_miopen_ctc_loss": _never,
    "_use_miopen_ctc_loss.Tensor": _never,
    "bmm.dtype": _widened_product,
    "dropout": _dropout,
    "log_softmax.int": partial(_cast_first, aten.log_softmax.int),
    "mm.dtype": _widened_product,
    "softmax.int": partial(_cast_first, aten.softmax.int),
}
