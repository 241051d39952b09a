"""`aten.attention` and its backward, each as one call of the kernel that suits the device."""

import math
from functools import partial

from torch import Tensor

from shardir.backend.kernels.attention import Kernel, Settings, choose
from shardir.backend.kernels.attention.kernel import Operands
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.backend.lowering.randomness import generator_source
from shardir.dialects.aten import OPS
from shardir.dialects.aten.attention import masks_of
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import tensor_of


@lowering(OPS["attention"], OPS["attention_backward"])
def _attention(e: Emitter, op: AtenOp) -> Lowered:
    if op.name == "aten.attention":
        run, (q, k, v), saved = _forward, op.operands[:3], []
    else:
        grad, q, k, v, out, lse = op.operands[:6]
        run, saved = _backward, [grad, out, lse]
    attn_mask, dropout_mask = masks_of(op)
    settings = _settings(e, op, tensor_of(q).shape[-1], has_dropout_mask=dropout_mask is not None)
    kernel = choose(e.env.device, tensor_of(q), tensor_of(k), tensor_of(v), attn_mask is not None, settings)
    call = e.opaque if settings.generator else e.call  # a compiled segment would not seed the generator
    return call(partial(run, kernel), *saved, q, k, v, attn_mask, dropout_mask)


def _settings(e: Emitter, op: AtenOp, head_size: int, has_dropout_mask: bool) -> Settings:
    dropout_p, scale = float(op.arg("dropout_p", 0)), op.arg("scale")
    is_random = dropout_p > 0 and not has_dropout_mask
    if is_random and not op.is_random:
        raise error_at(op, f"{op.name}: dropout needs a 'site' that the forward and the backward share, or a mask")
    return Settings(
        is_causal=bool(op.arg("is_causal")),
        scale=1 / math.sqrt(head_size or 1) if scale is None else float(scale),
        dropout_p=dropout_p,
        generator=generator_source(e, op) if is_random else None,
        mask_needs_gradient=len(op.results) == 4,
    )


def _forward(kernel: Kernel, *operands: Tensor) -> tuple[Tensor, Tensor]:
    return kernel.forward(Operands(*operands))


def _backward(kernel: Kernel, grad: Tensor, out: Tensor, lse: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
    return kernel.backward(Operands(*operands), grad, out, lse)
