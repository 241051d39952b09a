"""`aten.attention` and its backward, each as one call that picks its kernel when it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, fx
from xdsl.ir import SSAValue

from shardir.backend.env import Env
from shardir.backend.kernels.attention.kernel import Operands, Settings, as_last, merge_
from shardir.backend.kernels.attention.masked import KnownMasks, kernel_for, needs_tiles
from shardir.backend.kernels.attention.rectangles import Extent
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.backend.lowering.host_values import on_host
from shardir.backend.lowering.randomness import generator_source
from shardir.dialects.aten import OPS
from shardir.dialects.aten.attention_masks import Band, Comparison, Masks, query_and_key
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.dialects.sizes import Values, evaluate, maximum, real, symbols_in
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.sdpa_backends import named_backends


@dataclass(frozen=True)
class _Attention:
    """One op at run time, for one set of values of the program's symbols."""

    env: Env
    settings: Settings
    band: Band
    relations: Sequence[str]
    backends: str

    def __call__(self, known: KnownMasks | None, saved: Sequence[Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
        """`saved` is empty for the forward. For the backward it has the output's gradient, the output and `lse`."""
        q, k, v, attn_mask, dropout_mask, *compared = operands
        x = Operands(q, k, v, attn_mask, dropout_mask, _comparisons(self.relations, compared))
        settings = self.settings
        if q.is_cuda:
            settings = replace(settings, backends=named_backends(self.backends, self.env.sdpa_backends))
        kernel, x = kernel_for(x, self.band, known, settings)
        return kernel.backward(x, *saved) if saved else kernel.forward(x)


@lowering(OPS["attention"], OPS["attention_backward"])
def _attention(e: Emitter, op: AtenOp) -> Lowered:
    masks = Masks.of(op)
    saved, qkv = _saved_and_qkv(op)
    settings = _settings(e, op, masks)
    scale = _scale(op)
    arguments = _known_masks(e, op, masks), saved, *qkv, masks.attn_mask, masks.dropout_mask, *_compared(masks)

    def build(values: Values) -> _Attention:
        own = replace(settings, scale=evaluate(scale, values))
        return _Attention(
            e.env, own, Band(*evaluate(masks.band, values)), op.arg("compare", ()), op.arg("backends", "")
        )

    if symbols := symbols_in([masks.band, scale]):
        current = e.symbols.entry(build, symbols)
        return e.opaque(lambda *given: current()(*given), *arguments)
    # Compiled code would fix what changes between steps: the tiles, a seed, and on a GPU the choice of kernel.
    varies = needs_tiles(masks.band, bool(masks.comparisons), settings) or settings.generator
    return (e.opaque if varies or e.env.device.type == "cuda" else e.call)(build({}), *arguments)


@lowering(OPS["merge_attention"])
def _merge_attention(e: Emitter, op: AtenOp) -> Lowered:
    dtype = DTYPES[tensor_of(op.results[0]).dtype]
    return e.call(partial(_merged, dtype, bool(op.arg("is_last"))), *op.operands)


def _saved_and_qkv(op: AtenOp) -> tuple[list[SSAValue], Sequence[SSAValue]]:
    if op.name == "aten.attention":
        return [], op.operands[:3]
    grad, *qkv, out, lse = op.operands[:6]
    return [grad, out, lse], qkv


def _scale(op: AtenOp) -> float:
    if op.arg("scale") is not None:
        return real("float", op.arg("scale"))
    query, _ = query_and_key(op)
    return 1 / real("sqrt", maximum(query.shape[-1], 1))


def _settings(e: Emitter, op: AtenOp, masks: Masks) -> Settings:
    """Without the scale, which may depend on symbols."""
    dropout_p = float(op.arg("dropout_p", 0))
    is_random = dropout_p > 0 and masks.dropout_mask is None
    if is_random and not op.is_random:
        raise error_at(op, f"{op.name}: dropout needs a 'site' that the forward and the backward share, or a mask")
    return Settings(
        dropout_p=dropout_p,
        generator=generator_source(e, op) if is_random else None,
        mask_needs_gradient=len(op.results) == 4,
        mask_may_be_trained=_may_be_trained(masks.attn_mask, is_random),
        is_part=op.arg("part") is not None,
    )


def _may_be_trained(mask: SSAValue | None, is_random: bool) -> bool:
    """A forward's backward may be in another function, out of sight. With dropout both must get the same answer."""
    if mask is None or not is_float(tensor_of(mask).dtype):
        return False
    users = (use.operation for use in mask.uses)
    return is_random or any(user.name == "aten.attention_backward" and len(user.results) == 4 for user in users)


def _known_masks(e: Emitter, op: AtenOp, masks: Masks) -> fx.Node | None:
    """Returns the node of the op's `KnownMasks`, which ops with the same masks share. None if it could not help."""
    present = masks.attn_mask if masks.attn_mask is not None and _is_padding(masks.attn_mask) else None
    has_values = present is not None or bool(masks.comparisons)
    if e.env.device.type != "cuda" or (e.is_recorded if has_values else masks.band.lowest is None):
        return None
    query, key = query_and_key(op)
    sizes = (query.shape[0], query.shape[2], key.shape[2]), tuple(masks.band)
    build = partial(_build_known, e.env.device, op.arg("compare", ()))
    same = KnownMasks, sizes, present, *masks.comparisons
    if same not in e.shared and has_values:
        compared = [on_host(e, value) for value in _compared(masks)]
        e.shared[same] = e.opaque(build, *sizes, None if present is None else on_host(e, present), compared)
    elif same not in e.shared:  # a window alone is the same at every step, so a CUDA graph can hold its offsets
        e.shared[same] = e.opaque(e.symbols.entry(lambda values: build(*evaluate(sizes, values)), sizes))
    return e.shared[same]


def _build_known(
    device: torch.device,
    relations: Sequence[str],
    extent: Sequence[int],
    band: Sequence[int | None],
    present: Tensor | None = None,
    compared: Sequence[Tensor] = (),
) -> KnownMasks:
    return KnownMasks(device, Extent(*extent), Band(*band), _comparisons(relations, compared), present)


def _is_padding(mask: SSAValue) -> bool:
    """Whether a mask is booleans that all queries share."""
    shape, dtype, _ = tensor_of(mask)
    return dtype == "i1" and (1, 1, *shape)[-2] == 1


def _compared(masks: Masks) -> list[SSAValue]:
    return [value for each in masks.comparisons for value in (each.by_query, each.by_key)]


def _comparisons(relations: Sequence[str], compared: Sequence[Tensor]) -> list[Comparison[Tensor]]:
    return list(map(Comparison, relations, compared[::2], compared[1::2]))


def _merged(dtype: torch.dtype, is_last: bool, out: Tensor, lse: Tensor, *other: Tensor) -> tuple[Tensor, Tensor]:
    out = out.to(lse.dtype, copy=True)
    lse = lse.clone()
    merge_(out, lse, *other)
    return out.to(dtype), as_last(lse) if is_last else lse
