"""Lowers `aten.recurrence` and its backward, each to one call that inductor does not look into."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from shardir.backend.kernels.recurrence import Recurrence
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.aten import OPS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import tensor_of
from shardir.interop.dtypes import DTYPES


@lowering(OPS["recurrence"], OPS["recurrence_backward"])
def _recurrence(e: Emitter, op: AtenOp) -> Lowered:
    autocast = op.arg("autocast")
    layer = Recurrence(op.arg("cell"), op.arg("has_biases"), autocast and DTYPES[autocast])
    dtypes = [DTYPES[tensor_of(result).dtype] for result in op.results]
    if op.name == "aten.recurrence":
        kernel = partial(_forward, layer, dtypes)
    else:
        kernel = partial(_backward, layer, dtypes, op.arg("wanted"))
    return e.unpack(e.opaque(kernel, *op.operands), len(op.results))


def _forward(layer: Recurrence, dtypes: Sequence[torch.dtype], *operands: Tensor) -> list[Tensor]:
    return _as_results(layer.forward(operands), dtypes)


def _backward(
    layer: Recurrence, dtypes: Sequence[torch.dtype], wanted: Sequence[bool], *operands: Tensor
) -> list[Tensor]:
    count = len(wanted)
    return _as_results(layer.backward(operands[:count], operands[count:], wanted), dtypes)


def _as_results(tensors: Iterable[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Returns copies in the declared dtypes, since later kernels may overwrite each result.

    Autograd may give one tensor as the gradient of both biases. Under autocast, the dtypes differ
    between torch's kernels.
    """
    return [
        tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
        for tensor, dtype in zip(tensors, dtypes, strict=True)
    ]
