"""Runs the matmuls and sums of a mixture of experts on one rank.

`ids` has the expert of each row, and the rows are sorted by it. So each expert's rows lie together,
and an expert may have none. An id past the last expert marks a row that has no expert.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm
from torch.utils.weak import WeakTensorKeyDictionary

_ALIGNMENT = 8
"""`grouped_mm` needs rows of a multiple of 16 bytes."""
_GROUPED_CARDS = (9, 10)
"""The major versions of the cards with a kernel for `grouped_mm`. On others it is a slow loop."""
_MAX_GROUPS = 1023

_known_counts = WeakTensorKeyDictionary()
"""Each expert's number of rows, by `ids`, so that a layer waits for the GPU once at most."""


def note_counts(ids: Tensor, counts: list[int]) -> None:
    """Remembers how often 0, 1, 2 and so on occur in `ids`, which must not change afterwards."""
    _known_counts[ids] = counts


def multiply(rows: Tensor, weights: Tensor, ids: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns each row times its expert's matrix, plus that one's bias. Other rows get zeros."""
    experts = len(weights)
    if has_grouped_kernel(experts, rows, weights):
        out = grouped_mm(rows.contiguous(), weights, offs=_ends(ids, experts))
        if bias is not None:
            out += bias[ids.clamp(max=experts - 1)]
        return out.masked_fill_(ids.unsqueeze(1) >= experts, 0)
    out = rows.new_empty(len(rows), weights.shape[2])
    counts = _counts(ids, experts)
    *parts, unassigned = out.split_with_sizes(counts)
    by_expert = zip(rows.split_with_sizes(counts), weights, parts, strict=False)
    for expert, (own, weight, part) in enumerate(by_expert):
        if bias is None:
            torch.mm(own, weight, out=part)
        else:
            torch.addmm(bias[expert], own, weight, out=part)
    unassigned.zero_()
    return out


def outer(experts: int, left: Tensor, right: Tensor, ids: Tensor) -> Tensor:
    """Returns `left.T @ right` over each expert's rows, which is the gradient of its matrix."""
    if has_grouped_kernel(experts, left, right):
        return grouped_mm(left.contiguous().t(), right.contiguous(), offs=_ends(ids, experts))
    out = left.new_empty(experts, left.shape[1], right.shape[1])
    counts = _counts(ids, experts)
    by_expert = zip(left.t().split(counts, 1), right.split_with_sizes(counts), out, strict=False)
    for columns, rows, part in by_expert:
        torch.mm(columns, rows, out=part)
    return out


def total(experts: int, rows: Tensor, ids: Tensor) -> Tensor:
    """Returns the sum of each expert's rows, which is the gradient of its bias."""
    # `index_add` would add up in the rows' own precision, and on a GPU in no fixed order.
    by_expert = rows.split_with_sizes(_counts(ids, experts))[:experts]
    return torch.stack([own.sum(0) for own in by_expert])


def has_grouped_kernel(experts: int, rows: Tensor, other: Tensor) -> bool:
    """Whether torch's `grouped_mm` takes these operands.

    With it, one launch serves all experts, and the host need not know their counts.
    """
    if not rows.is_cuda or rows.dtype != torch.bfloat16 or not rows.numel():
        return False
    if experts > _MAX_GROUPS:
        return False
    if torch.cuda.get_device_capability(rows.device)[0] not in _GROUPED_CARDS:
        return False
    sizes = (*rows.shape[1:], *other.shape[1:], rows.storage_offset(), other.storage_offset())
    is_dense = other.is_contiguous() or other.mT.is_contiguous()
    return is_dense and all(size % _ALIGNMENT == 0 for size in sizes)


def _ends(ids: Tensor, experts: int) -> Tensor:
    """Returns where each expert's rows end, as a tensor on the device."""
    every = torch.arange(experts, device=ids.device)
    return torch.searchsorted(ids, every, right=True, out_int32=True)


def _counts(ids: Tensor, experts: int) -> list[int]:
    """Returns the number of rows of each expert, and then that of the rows that have none."""
    counts = (_known_counts.get(ids) or [])[:experts]
    if len(counts) < experts:
        counts = [stop - start for start, stop in pairwise([0, *_ends(ids, experts).tolist()])]
        note_counts(ids, counts)
    return [*counts, len(ids) - sum(counts)]
