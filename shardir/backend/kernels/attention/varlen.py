"""Calls torch's variable-length flash kernel, which takes offsets and a window for a mask."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardir.backend.kernels.attention.cuda import Flash, Philox, aligned, unpadded
from shardir.backend.kernels.attention.kernel import (
    Kernel,
    KernelSettings,
    Operands,
    as_last,
    aten,
    merge_,
)
from shardir.backend.kernels.attention.launches import Launch, Window
from shardir.interop.transfers import sent_to


class Offsets(NamedTuple):
    """A `Launch` as the kernel takes it. The segments must cover all queries and all keys."""

    queries: Tensor
    keys: Tensor
    longest: int
    window: Window

    @classmethod
    def of(cls, launch: Launch, device: torch.device) -> "Offsets":
        both = torch.tensor(
            [launch.query_offsets, launch.key_offsets], dtype=torch.int32, device="cpu"
        )
        queries, keys = sent_to(device, both)
        return cls(queries, keys, launch.longest, launch.window)


class VarlenFlash(Flash):
    """One launch of the variable-length kernel.

    A query whose segment has no key for it gets zeros, and an `lse` of minus infinity.
    """

    def __init__(self, settings: KernelSettings, offsets: Offsets) -> None:
        super().__init__(settings)
        self.offsets = offsets

    def launch(self, x: Operands) -> tuple[Tensor, Tensor, Philox]:
        kernel = aten._flash_attention_forward.default
        tensors = _packed(x.q, x.k, x.v)
        out, lse, seed, offset, _ = kernel(*tensors, return_debug_mask=False, **self.options)
        lse.masked_fill_(lse.isinf(), -math.inf)
        lse = lse.unflatten(1, (len(x.q), -1)).transpose(0, 1)  # it was `[heads, rows * length]`
        return _unpacked(out, x.q), lse, (seed, offset)

    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        state, unused = Flash(self.settings).philox(x, x.q.new_empty(2, dtype=torch.uint64))
        tensors = *_packed(grad, x.q, x.k, x.v, out), lse.transpose(0, 1).contiguous().flatten(1)
        kernel = aten._flash_attention_backward.default
        gradients = kernel(*tensors, rng_state=state, unused=unused, **self.options)
        return tuple(map(_unpacked, gradients, (x.q, x.k, x.v)))

    @property
    def options(self) -> dict[str, Any]:
        queries, keys, longest, window = self.offsets
        # With `max_q` of 1 the kernel assumes one query in every segment. It also cuts a window's
        # sides to `max_k`, which hides keys from a segment that has more queries than that.
        longest = max(longest, 2)
        return super().options | {
            "cum_seq_q": queries,
            "cum_seq_k": keys,
            "max_q": longest,
            "max_k": longest,
            "is_causal": window == (None, 0),
            "window_size_left": window.left,
            "window_size_right": window.right,
        }


class Segmented(Kernel):
    """Attention as several variable-length launches, whose offsets stand for all the masks."""

    def __init__(self, settings: KernelSettings, launches: Sequence[Offsets]) -> None:
        super().__init__(settings)
        self.launches = launches

    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        x = _in_packed_order(x)
        results = (kernel.forward(x) for kernel in self._kernels())
        out, lse = next(results)
        for other in results:
            merge_(out, lse, *other)
        return out, lse if self.settings.is_part else as_last(lse)

    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        x = _in_packed_order(x)
        results = (kernel.backward(x, grad, out, lse) for kernel in self._kernels())
        totals = next(results)
        for gradients in results:
            for total, gradient in zip(totals, gradients, strict=True):
                total.add_(gradient)
        return totals

    def _kernels(self) -> Iterator[Kernel]:
        for index, offsets in enumerate(self.launches):
            yield VarlenFlash(self.settings.of_tile(index), offsets)


def _packed(*tensors: Tensor) -> list[Tensor]:
    """Returns each tensor as `[rows * length, heads, size]`.

    That is only a view of a tensor that lies in memory as a projection wrote it.
    """
    return aligned(*(x.transpose(1, 2).flatten(0, 1) for x in tensors))


def _unpacked(x: Tensor, like: Tensor) -> Tensor:
    return unpadded(x, like).unflatten(0, (len(like), -1)).transpose(1, 2)


def _in_packed_order(x: Operands) -> Operands:
    """Makes once any copy that `_packed` would make for each launch."""
    q, k, v = (_unpacked(t.transpose(1, 2).flatten(0, 1), t) for t in (x.q, x.k, x.v))
    return Operands(q, k, v, None, None)
