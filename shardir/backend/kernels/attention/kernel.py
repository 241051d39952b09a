"""What all attention kernels take and give, and the preparation of operands that they share.

Operands are `[batch, heads, length, size]`, and keys and values may have fewer heads. The forward gives the output
and each row's log-sum-exp, so without dropout a forward and its backward need not use the same kernel.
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
class Settings:
    """All that one op fixes before it runs."""

    is_causal: bool = False
    scale: float = 1.0
    dropout_p: float = 0.0
    generator: Callable[..., torch.Generator] | None = None
    """Gives the freshly seeded generator of the dropout, or with `tile=` that of one tile.

    None if there is no dropout, or its mask is an operand.
    """
    mask_needs_gradient: bool = False
    mask_may_be_trained: bool = False
    """Rules out cuDNN, which has no gradient for a mask. A forward and its backward agree on it under dropout."""
    is_part: bool = False
    """The softmax runs over more keys than these, and the backward's `out` and `lse` are over all of them."""
    backends: Backends = ()
    """The CUDA kernels that may run. Plain matmuls always may."""

    def of_tile(self, index: int) -> "Settings":
        """Returns the settings for one of an op's several launches, which draws from a generator of its own."""
        return replace(self, generator=partial(self.generator, tile=index)) if self.generator else self


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    attn_mask: Tensor | None
    dropout_mask: Tensor | None
    comparisons: Sequence[Comparison[Tensor]] = ()


class Kernel(ABC):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        """The output and the log-sum-exp."""

    @abstractmethod
    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        """The gradients of the query, the key and the value, and that of the mask if it needs one."""


def merge_(out: Tensor, lse: Tensor, other_out: Tensor, other_lse: Tensor) -> None:
    """Adds the result over more keys to `out` and `lse`."""
    share = torch.sigmoid(other_lse - lse).masked_fill_(other_lse.isneginf(), 0)
    out.lerp_(other_out.to(out.dtype), share.unsqueeze(-1).to(out.dtype))
    lse.copy_(torch.logaddexp(lse, other_lse))


def as_last(lse: Tensor) -> Tensor:
    """The backward kernels subtract `lse` from scores of minus infinity, so a row without keys needs a finite one."""
    return lse.masked_fill(lse.isneginf(), 0)


def sees_nothing(mask: Tensor, queries: int, is_causal: bool) -> Tensor:
    """Returns for each query whether the mask hides all its keys. Kernels do not agree on what such a row gets."""
    seen = (mask if mask.dtype == torch.bool else ~mask.isneginf()).view(torch.uint8)
    if not is_causal:
        return seen.amax(-1, keepdim=True) == 0
    found, first = seen.max(-1, keepdim=True)
    return (found == 0) | (first > torch.arange(queries, device=mask.device).unsqueeze(-1))


def with_dense_rows(x: Tensor, alignment: int = 1) -> Tensor:
    """The kernels read each row as one run of memory at a multiple of `alignment`, and not all of them check."""
    *outer, inner = x.stride()
    if inner == 1 and outer[-1] >= x.shape[-1] and (alignment == 1 or _is_aligned(x, alignment)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _is_aligned(x: Tensor, alignment: int) -> bool:
    return not x.storage_offset() % alignment and all(stride and stride % alignment == 0 for stride in x.stride()[:-1])


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean or additive mask as an additive one of rank 4."""
    if mask.dtype == torch.bool:
        mask = torch.full_like(mask, -math.inf, dtype=dtype).masked_fill_(mask, 0)
    return with_rank_4(mask.to(dtype))


def with_rank_4(mask: Tensor) -> Tensor:
    return mask.reshape((1,) * (4 - mask.dim()) + tuple(mask.shape))


def narrowed(x: Tensor, parts: dict[int, range]) -> Tensor:
    """A dim of size 1 is broadcast, so it stays as it is."""
    for dim, part in parts.items():
        if x.shape[dim] not in (1, len(part)):
            x = x.narrow(dim, part.start, len(part))
    return x


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def sum_repeats(grad: Tensor, like: Tensor) -> Tensor:
    """The gradient of `repeat_heads`, and of a broadcast batch."""
    if grad.shape[1] != like.shape[1]:
        grad = grad.unflatten(1, (like.shape[1], grad.shape[1] // like.shape[1])).sum(2)
    return grad.sum_to_size(like.shape).to(like.dtype)
