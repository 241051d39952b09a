"""Lowers `aten.take_rows` and `aten.sum_rows`."""

import torch
from torch import Tensor

from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.aten import OPS
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import tensor_of


@lowering(OPS["take_rows"])
def _take_rows(e: Emitter, op: AtenOp) -> Lowered:
    return e.call(_take, *op.operands)


@lowering(OPS["sum_rows"])
def _sum_rows(e: Emitter, op: AtenOp) -> Lowered:
    return e.call(_sum, *op.operands, *tensor_of(op.results[0]).shape[:2])


def _take(table: Tensor, index: Tensor) -> Tensor:
    rows = table.flatten(0, 1).index_select(0, _flat(index, *table.shape[:2]))
    return rows.unflatten(0, index.shape)


def _sum(rows: Tensor, index: Tensor, parts: int, size: int) -> Tensor:
    total = rows.new_zeros(parts * size, *rows.shape[2:])
    total.index_add_(0, _flat(index, parts, size), rows.flatten(0, 1))
    return total.unflatten(0, (parts, size))


def _flat(index: Tensor, parts: int, size: int) -> Tensor:
    """Returns the indices into `parts` tables of `size` rows, as if those were one."""
    if parts > 1:
        index = index + torch.arange(parts, device=index.device).unsqueeze(1) * size
    return index.flatten()
