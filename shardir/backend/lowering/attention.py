"""`aten.attention` and its backward, each as one call of the kernel that suits the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shardir.backend.kernels.attention import Kernel, Settings, choose, choose_for
from shardir.backend.kernels.attention.kernel import Operands
from shardir.backend.kernels.attention.tiled import Tiled, as_last, merge_
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.backend.lowering.randomness import generator_source
from shardir.dialects.aten import OPS
from shardir.dialects.aten.attention_masks import Band, Comparison, Masks
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.sizes import Values, estimate, evaluate, maximum, real, symbols_in
from shardir.interop.dtypes import DTYPES


@lowering(OPS["attention"], OPS["attention_backward"])
def _attention(e: Emitter, op: AtenOp) -> Lowered:
    if op.name == "aten.attention":
        run, (q, k, v), saved = _forward, op.operands[:3], []
    else:
        grad, q, k, v, out, lse = op.operands[:6]
        run, saved = _backward, [grad, out, lse]
    masks, relations = Masks.of(op), op.arg("compare", ())
    has_dropout_mask, head_size = masks.dropout_mask is not None, tensor_of(q).shape[-1]
    scale = 1 / real("sqrt", maximum(head_size, 1)) if op.arg("scale") is None else real("float", op.arg("scale"))
    settings = _settings(e, op, estimate(scale), has_dropout_mask)
    is_tiled = masks.band != (None, 0 if settings.is_causal else None) or relations or settings.is_part
    call = e.opaque if is_tiled or settings.generator else e.call  # tiles depend on the data, and a seed on the step
    operands = [*saved, q, k, v, masks.attn_mask, masks.dropout_mask]
    operands += op.operands[len(op.operands) - 2 * len(relations) :]

    def with_kernel(values: Values) -> Callable[..., tuple[Tensor, ...]]:
        own = replace(settings, scale=evaluate(scale, values))
        if is_tiled:
            return partial(run, Tiled(own, Band(*evaluate(masks.band, values)), choose_for), relations)
        tensors = tensor_of(q), tensor_of(k), tensor_of(v)
        return partial(run, choose(e.env.device, *tensors, masks.attn_mask is not None, own), relations)

    if not (symbols := symbols_in([masks.band, scale])):
        return call(with_kernel({}), *operands)
    current = e.symbols.entry(with_kernel, symbols)
    return e.opaque(lambda *tensors: current()(*tensors), *operands)


@lowering(OPS["merge_attention"])
def _merge_attention(e: Emitter, op: AtenOp) -> Lowered:
    dtype = DTYPES[tensor_of(op.results[0]).dtype]
    return e.call(partial(_merged, dtype, bool(op.arg("is_last"))), *op.operands)


def _settings(e: Emitter, op: AtenOp, scale: float, has_dropout_mask: bool) -> Settings:
    dropout_p = float(op.arg("dropout_p", 0))
    is_random = dropout_p > 0 and not has_dropout_mask
    if is_random and not op.is_random:
        raise error_at(op, f"{op.name}: dropout needs a 'site' that the forward and the backward share, or a mask")
    return Settings(
        is_causal=bool(op.arg("is_causal")),
        scale=scale,
        dropout_p=dropout_p,
        generator=generator_source(e, op) if is_random else None,
        mask_needs_gradient=len(op.results) == 4,
        is_part=op.arg("part") is not None,
    )


def _forward(kernel: Kernel, relations: Sequence[str], *operands: Tensor) -> tuple[Tensor, Tensor]:
    return kernel.forward(_operands(relations, *operands))


def _backward(
    kernel: Kernel, relations: Sequence[str], grad: Tensor, out: Tensor, lse: Tensor, *operands: Tensor
) -> tuple[Tensor, ...]:
    return kernel.backward(_operands(relations, *operands), grad, out, lse)


def _operands(relations: Sequence[str], *operands: Tensor) -> Operands:
    q, k, v, attn_mask, dropout_mask, *compared = operands
    return Operands(q, k, v, attn_mask, dropout_mask, list(map(Comparison, relations, compared[::2], compared[1::2])))


def _merged(dtype: torch.dtype, is_last: bool, out: Tensor, lse: Tensor, *other: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = out.to(lse.dtype, copy=True), lse.clone()
    merge_(out, lse, *other)
    return out.to(dtype), as_last(lse) if is_last else lse
