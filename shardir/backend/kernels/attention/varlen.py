"""Calls torch's variable-length flash kernel, which takes offsets and a window for a mask."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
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
    zeros_by_position,
)
from shardir.backend.kernels.attention.launches import Launch, Window
from shardir.interop.transfers import sent_to


class Offsets(NamedTuple):
    """A `Launch` as the kernel takes it. The segments must cover all queries and all keys."""

    queries: Tensor
    keys: Tensor
    longest: int
    window: Window
    copied_keys: Tensor | None = None
    """The indices of the keys to run on, in the flattened batch. None stands for all."""

    @classmethod
    def of(cls, launch: Launch, device: torch.device) -> "Offsets":
        both = torch.tensor(
            [launch.query_offsets, launch.key_offsets], dtype=torch.int32, device="cpu"
        )
        queries, keys = sent_to(device, both)
        copied = None
        if launch.copied_keys is not None:
            runs = [np.arange(run.start, run.stop) for run in launch.copied_keys]
            copied = sent_to(device, torch.from_numpy(np.concatenate(runs)))
        return cls(queries, keys, launch.longest, launch.window, copied)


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
        queries, keys, longest, window, _ = self.offsets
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


class OnCopiedKeys(Kernel):
    """One launch on copies of keys and values, so that several segments can see the same ones."""

    def __init__(self, kernel: VarlenFlash, indices: Tensor) -> None:
        super().__init__(kernel.settings)
        self.kernel = kernel
        self.indices = indices

    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        return self.kernel.forward(self._copied(x))

    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        dq, dk, dv = self.kernel.backward(self._copied(x), grad, out, lse)
        return dq, self._summed(dk, x.k), self._summed(dv, x.v)

    def _copied(self, x: Operands) -> Operands:
        k, v = (_flat(each).index_select(0, self.indices) for each in (x.k, x.v))
        return x._replace(k=k[None].transpose(1, 2), v=v[None].transpose(1, 2))

    def _summed(self, gradient: Tensor, like: Tensor) -> Tensor:
        """Returns the gradient of `like` from that of its copies, which it adds up in fp32."""
        total = zeros_by_position(like)
        _flat(total).index_add_(0, self.indices, _flat(gradient).to(total.dtype))
        return total.to(like.dtype)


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
            kernel = VarlenFlash(self.settings.of_tile(index), offsets)
            copied = offsets.copied_keys
            yield kernel if copied is None else OnCopiedKeys(kernel, copied)


def _flat(x: Tensor) -> Tensor:
    """Returns `x` as `[rows * length, heads, size]`.

    That is only a view of a tensor that lies in memory as a projection wrote it.
    """
    return x.transpose(1, 2).flatten(0, 1)


def _packed(*tensors: Tensor) -> list[Tensor]:
    """Returns the tensors as the kernel reads them."""
    return aligned(*map(_flat, tensors))


def _unpacked(x: Tensor, like: Tensor) -> Tensor:
    return unpadded(x, like).unflatten(0, (len(like), -1)).transpose(1, 2)


def _in_packed_order(x: Operands) -> Operands:
    """Makes once any copy that `_packed` would make for each launch."""
    q, k, v = (_unpacked(_flat(t), t) for t in (x.q, x.k, x.v))
    return Operands(q, k, v, None, None)
