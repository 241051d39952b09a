"""Lowers `aten.recurrence` and its backward, each to one call that inductor does not look into.

A forward op hands what its kernel has kept to its backward op, if that is in the same function and
has the same operands. Any other backward op runs the layer again. So do all under a memory limit,
since the cost model does not know how much a kernel keeps.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from shardir.backend.kernels.recurrence import RecordedRun, Recurrence
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.aten import OPS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.settings import options_of
from shardir.interop.dtypes import DTYPES


@lowering(OPS["recurrence"])
def _recurrence(e: Emitter, op: AtenOp) -> Lowered:
    layer = _layer_of(op)
    backward = _backward_of(e, op)
    if backward is None:
        results = e.opaque(partial(_forward, layer, _dtypes_of(op)), *op.operands)
    else:
        run = e.opaque(layer.recorded, list(op.operands), backward.arg("wanted"))
        e.shared[backward] = run
        results = e.opaque(partial(_results_of, _dtypes_of(op)), run)
    return e.unpack(results, len(op.results))


@lowering(OPS["recurrence_backward"])
def _recurrence_backward(e: Emitter, op: AtenOp) -> Lowered:
    wanted = op.arg("wanted")
    count = len(wanted)
    run = e.shared.get(op) or e.opaque(_layer_of(op).recorded, list(op.operands[:count]), wanted)
    grads = op.operands[count + 1 :]
    return e.unpack(e.opaque(partial(_backward, _dtypes_of(op)), run, *grads), len(op.results))


def _backward_of(e: Emitter, forward: AtenOp) -> AtenOp | None:
    """Returns the backward op that can take over what a forward op's kernel keeps, if any."""
    if options_of(e.module).memory_limit is not None:
        return None
    y = forward.results[0]
    leading = [*forward.operands, y]
    for user in (use.operation for use in y.uses):
        is_backward = isinstance(user, OPS["recurrence_backward"]) and user in e.positions
        if is_backward and list(user.operands[: len(leading)]) == leading:
            return cast(AtenOp, user)
    return None


def _layer_of(op: AtenOp) -> Recurrence:
    autocast = op.arg("autocast")
    return Recurrence(op.arg("cell"), op.arg("has_biases"), autocast and DTYPES[autocast])


def _dtypes_of(op: AtenOp) -> list[torch.dtype]:
    return [DTYPES[tensor_of(result).dtype] for result in op.results]


def _forward(layer: Recurrence, dtypes: Sequence[torch.dtype], *operands: Tensor) -> list[Tensor]:
    return _as_results(layer.forward(operands), dtypes)


def _results_of(dtypes: Sequence[torch.dtype], run: RecordedRun) -> list[Tensor]:
    return _as_results(run.results, dtypes)


def _backward(dtypes: Sequence[torch.dtype], run: RecordedRun, *grads: Tensor) -> list[Tensor]:
    return _as_results(run.backward(grads), dtypes)


def _as_results(tensors: Iterable[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Returns copies in the declared dtypes, since later kernels may overwrite each result.

    Autograd may give one tensor as the gradient of both biases. Under autocast, the dtypes differ
    between torch's kernels.
    """
    return [
        tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)
        for tensor, dtype in zip(tensors, dtypes, strict=True)
    ]
