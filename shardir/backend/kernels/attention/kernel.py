"""The interface of all attention kernels, and the helpers with which they prepare their operands.

Operands are `[batch, heads, length, size]`, and keys and values may have fewer heads. The forward
gives the output and `lse`, the log-sum-exp of each query's scores. That is all that a backward
needs, so without dropout the two need not use the same kernel.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardir.dialects.aten.attention_masks import Comparison
from shardir.interop.private.sdpa_backends import Backends

aten: Any = torch.ops.aten


@dataclass(frozen=True)
class KernelSettings:
    """All that a kernel needs to know of an attention op, other than its tensors."""

    is_causal: bool = False
    scale: float = 1.0
    dropout_p: float = 0.0
    generator: Callable[..., torch.Generator] | None = None
    """Gives the freshly seeded generator of the dropout, or with `tile=` that of one tile.

    None if there is no dropout, or its mask is an operand.
    """
    mask_needs_gradient: bool = False
    mask_may_be_trained: bool = False
    """Rules out cuDNN, which has no gradient for a mask. Under dropout both passes agree on it."""
    is_part: bool = False
    """The softmax has more keys than these, and the backward's `out` and `lse` are over all."""
    backends: Backends = ()
    """The CUDA kernels that may run. Plain matmuls always may."""

    def of_tile(self, index: int) -> "KernelSettings":
        """Returns the settings for one of an op's several launches, with a generator of its own."""
        if not self.generator:
            return self
        return replace(self, generator=partial(self.generator, tile=index))


class Operands(NamedTuple):
    """The tensors of a forward. `dialects/aten/attention_masks.py` explains the kinds of mask."""

    q: Tensor
    k: Tensor
    v: Tensor
    attn_mask: Tensor | None
    dropout_mask: Tensor | None
    comparisons: Sequence[Comparison[Tensor]] = ()


class Kernel(ABC):
    """One way to compute attention and its gradients."""

    def __init__(self, settings: KernelSettings) -> None:
        self.settings = settings

    @abstractmethod
    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        """Returns the output and the log-sum-exp."""

    @abstractmethod
    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        """Returns the gradients of the query, the key and the value, and the mask's if needed."""


def merge_(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Updates `out` and `lse`, in place, so that they also cover the keys of another result."""
    share = torch.sigmoid(other_lse - lse).masked_fill_(other_lse.isneginf(), 0)
    out.lerp_(other_out.to(out.dtype), share.unsqueeze(-1).to(out.dtype))
    lse.copy_(torch.logaddexp(lse, other_lse))


def as_last(lse: Tensor) -> Tensor:
    """Returns `lse` as the backward needs it, once no more keys are to be merged in.

    The backward subtracts it from scores of minus infinity, so a row without keys needs a finite
    one.
    """
    return lse.masked_fill(lse.isneginf(), 0)


def zeros_by_position(like: Tensor) -> Tensor:
    """Returns zeros of the shape of `like` to add up results in, in at least fp32.

    The heads of each position lie side by side, so the reshape for a projection is free.
    """
    batch, heads, length, size = like.shape
    dtype = torch.promote_types(like.dtype, torch.float32)
    return like.new_zeros(batch, length, heads, size, dtype=dtype).transpose(1, 2)


def sees_nothing(mask: Tensor, queries: int, is_causal: bool) -> Tensor:
    """Returns for each query whether the mask hides all its keys.

    Kernels do not agree on what such a row gets, so their callers overwrite it.
    """
    seen = (mask if mask.dtype == torch.bool else ~mask.isneginf()).view(torch.uint8)
    if not is_causal:
        return seen.amax(-1, keepdim=True) == 0
    # A causal query is also blind if the first key that the mask shows comes after its own.
    found, first = seen.max(-1, keepdim=True)
    return (found == 0) | (first > torch.arange(queries, device=mask.device).unsqueeze(-1))


def with_dense_rows(x: Tensor, alignment: int = 1) -> Tensor:
    """Returns `x` or a copy, in which each row is one run of memory at a multiple of `alignment`.

    The kernels read rows so, and not all of them check.
    """
    *outer, inner = x.stride()
    if inner == 1 and outer[-1] >= x.shape[-1] and (alignment == 1 or _is_aligned(x, alignment)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _is_aligned(x: Tensor, alignment: int) -> bool:
    if x.storage_offset() % alignment:
        return False
    return all(stride and stride % alignment == 0 for stride in x.stride()[:-1])


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a boolean or additive mask as an additive one of rank 4."""
    if mask.dtype == torch.bool:
        mask = torch.full_like(mask, -math.inf, dtype=dtype).masked_fill_(mask, 0)
    return with_rank_4(mask.to(dtype))


def with_rank_4(mask: Tensor) -> Tensor:
    return mask.reshape((1,) * (4 - mask.dim()) + tuple(mask.shape))


def narrowed(x: Tensor, parts: dict[int, range]) -> Tensor:
    """Returns the view of `x` that has `parts`, by dim. A dim of size 1 broadcasts, and stays."""
    for dim, part in parts.items():
        if x.shape[dim] not in (1, len(part)):
            x = x.narrow(dim, part.start, len(part))
    return x


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Repeats each of a group's keys or values for the query heads that share it."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def sum_repeats(grad: Tensor, like: Tensor) -> Tensor:
    """Returns the gradient of `like`, from that of its repeated heads and its broadcast batch."""
    if grad.shape[1] != like.shape[1]:
        grad = grad.unflatten(1, (like.shape[1], grad.shape[1] // like.shape[1])).sum(2)
    return grad.sum_to_size(like.shape).to(like.dtype)
