"""Calls torch's three fused attention kernels for CUDA, with operands in the form each needs."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardir.backend.kernels.attention.kernel import (
    Kernel,
    Operands,
    additive,
    aten,
    repeat_heads,
    sees_nothing,
    sum_repeats,
    with_dense_rows,
)
from shardir.backend.random_streams import as_default_generator

Philox = tuple[Tensor, Tensor]
"""The seed and the offset from which a kernel drew its dropout mask."""

ALIGNMENT = 8
"""All three kernels need a head's size, and its start in memory, to be a multiple of this."""
_CUDNN_HIDDEN = -65504.0
"""What torch hides a score with for cuDNN, where a block of minus infinities can give NaN."""
_PHILOX = slice(6, 8)
"""Where the seed and the offset are among the results of flash and of cuDNN."""
_PROBE_LENGTH = 64
"""The shortest sequence that all three kernels take."""


class CudaKernel(Kernel):
    """What the three kernels share, which is how they draw their dropout.

    They draw from torch's default generator, so the op's own takes its place for the launch.
    """

    @abstractmethod
    def launch(self, x: Operands) -> tuple[Tensor, Tensor, Philox]:
        """Returns the output, the log-sum-exp, and the state of the generator before the launch."""

    def forward(self, x: Operands) -> tuple[Tensor, Tensor]:
        return self._seeded_launch(x)[:2]

    def philox(self, x: Operands, unused: Tensor) -> Philox:
        """Returns the state that the forward drew from, or without dropout, `unused` twice.

        That state depends only on the seed of the op's generator. But its dtype and device differ
        by kernel, and change while a CUDA graph is recorded. So it is taken from a forward launch
        on one head of a few rows, and the IR needs no value for it.
        """
        if not self.settings.dropout_p:
            return unused, unused
        q, k, v = (t.new_zeros(1, 1, _PROBE_LENGTH, t.shape[-1]) for t in (x.q, x.k, x.v))
        return self._seeded_launch(Operands(q, k, v, None, None))[2]

    def _seeded_launch(self, x: Operands) -> tuple[Tensor, Tensor, Philox]:
        if self.settings.generator is None:
            return self.launch(x)
        with as_default_generator(self.settings.generator()):
            return self.launch(x)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that a kernel's forward and backward both take."""
        settings = self.settings
        return {
            "dropout_p": settings.dropout_p,
            "is_causal": settings.is_causal,
            "scale": settings.scale,
        }


class Flash(CudaKernel):
    """Flash attention, which takes grouped heads, and no mask."""

    def launch(self, x: Operands) -> tuple[Tensor, Tensor, Philox]:
        kernel = aten._scaled_dot_product_flash_attention.default
        results = kernel(*aligned(x.q, x.k, x.v), **self.options)
        return unpadded(results[0], x.v), results[1], results[_PHILOX]

    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        seed, offset = self.philox(x, x.q.new_empty(2, dtype=torch.uint64))
        tensors = *aligned(grad, x.q, x.k, x.v, out), lse.contiguous()
        gradients = aten._scaled_dot_product_flash_attention_backward.default(
            *tensors, **_lengths(x), philox_seed=seed, philox_offset=offset, **self.options
        )
        return tuple(map(unpadded, gradients, (x.q, x.k, x.v)))


class Cudnn(CudaKernel):
    """cuDNN's attention, which takes grouped heads, and a mask that needs no gradient."""

    def launch(self, x: Operands) -> tuple[Tensor, Tensor, Philox]:
        kernel = aten._scaled_dot_product_cudnn_attention.default
        tensors = *aligned(x.q, x.k, x.v), _cudnn_bias(x)
        results = kernel(*tensors, compute_log_sumexp=True, **self.options)
        out = results[0]
        lse = results[1].reshape(x.q.shape[:3])
        if x.attn_mask is not None:
            # A row that sees no key gets zeros. With an `lse` of 0, the backward leaves it out too.
            mask = additive(x.attn_mask, x.q.dtype)
            blind = sees_nothing(mask, x.q.shape[2], self.settings.is_causal)
            out.masked_fill_(blind, 0)
            lse.masked_fill_(blind[..., 0], 0)
        return out, lse, results[_PHILOX]

    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        grad, q, k, v, out = aligned(grad, x.q, x.k, x.v, out)
        if grad.stride() != out.stride():  # torch caches the plan without the gradient's strides
            grad = torch.empty_like(out).copy_(grad)
        philox = self.philox(x, q.new_empty((), dtype=torch.int64))
        kernel = aten._scaled_dot_product_cudnn_attention_backward.default
        tensors = grad, q, k, v, out, lse.contiguous().unsqueeze(-1)
        return kernel(*tensors, *philox, _cudnn_bias(x), **_lengths(x), **self.options)


class Efficient(CudaKernel):
    """Memory-efficient attention, which takes fp32 and any mask.

    It knows no groups of heads, and pads the rows of the mask and of the log-sum-exp.
    """

    def launch(self, x: Operands) -> tuple[Tensor, Tensor, Philox]:
        kernel = aten._scaled_dot_product_efficient_attention.default
        tensors = *_per_query_head(x, x.q, x.k, x.v), _padded_mask(x)
        out, lse, seed, offset = kernel(*tensors, compute_log_sumexp=True, **self.options)
        lse = lse.narrow(-1, 0, x.q.shape[2]).contiguous()
        return _by_position(unpadded(out, x.v)), lse, (seed, offset)

    def backward(self, x: Operands, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        kernel = aten._scaled_dot_product_efficient_attention_backward.default
        tensors = *_per_query_head(x, grad, x.q, x.k, x.v), _padded_mask(x)
        saved = _by_position(_padded(out, ALIGNMENT)), _padded(lse, 32).contiguous()
        philox = self.philox(x, x.q.new_empty((), dtype=torch.int64))
        wanted = [True, True, True, self.settings.mask_needs_gradient]
        *padded, dmask = kernel(*tensors, *saved, *philox, grad_input_mask=wanted, **self.options)
        pairs = zip(padded, (x.q, x.k, x.v), strict=True)
        gradients = [sum_repeats(unpadded(gradient, like), like) for gradient, like in pairs]
        if x.attn_mask is not None and self.settings.mask_needs_gradient:
            gradients.append(
                dmask.sum_to_size(x.attn_mask.shape).to(x.attn_mask.dtype).contiguous()
            )
        return tuple(gradients)


def aligned(*tensors: Tensor) -> list[Tensor]:
    """Returns the tensors as the kernels can read them, with zeros after heads of an odd size."""
    return [with_dense_rows(_padded(x, ALIGNMENT), ALIGNMENT) for x in tensors]


def unpadded(x: Tensor, like: Tensor) -> Tensor:
    """Returns a kernel's result without the zeros that `aligned` has added to `like`."""
    return x if x.shape[-1] == like.shape[-1] else x.narrow(-1, 0, like.shape[-1])


def _lengths(x: Operands) -> dict[str, Any]:
    """Returns the keywords that tell flash and cuDNN that all sequences have one length."""
    return {"cum_seq_q": None, "cum_seq_k": None, "max_q": x.q.shape[2], "max_k": x.k.shape[2]}


def _padded(x: Tensor, multiple: int) -> Tensor:
    """Pads the last dim with zeros, up to a multiple of `multiple`."""
    return pad(x, (0, -x.shape[-1] % multiple)) if x.shape[-1] % multiple else x


def _by_position(x: Tensor) -> Tensor:
    """Returns `x` with the heads of each position side by side, as in `Efficient`'s output."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _per_query_head(x: Operands, *tensors: Tensor) -> list[Tensor]:
    return aligned(*(repeat_heads(tensor, x.q.shape[1]) for tensor in tensors))


def _cudnn_bias(x: Operands) -> Tensor | None:
    if x.attn_mask is None:
        return None
    bias = additive(x.attn_mask, x.q.dtype)
    if x.attn_mask.dtype == torch.bool:
        bias.clamp_(min=_CUDNN_HIDDEN)
    return bias.expand(*bias.shape[:3], x.k.shape[2]).contiguous()  # torch broadcasts other dims


def _padded_mask(x: Operands) -> Tensor | None:
    """Returns the mask for `Efficient`: additive, of the scores' shape, with aligned rows."""
    if x.attn_mask is None:
        return None
    mask = additive(x.attn_mask, x.q.dtype)
    keys = x.k.shape[2]
    rows = mask.expand(*mask.shape[:3], keys)  # a row that all queries share stays one
    rows = with_dense_rows(_padded(rows, 16), alignment=16).narrow(-1, 0, keys)
    return rows.expand(*x.q.shape[:3], keys)
