"""Lowers `aten.attention` and its backward, each to one call that picks its kernel when it runs.

The kernels, and the choice among them, are in `kernels/attention/`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from xdsl.ir import BlockArgument, SSAValue

from shardir.backend.env import Env
from shardir.backend.kernels.attention.isolation import isolated
from shardir.backend.kernels.attention.kernel import KernelSettings, Operands, as_last, merge_
from shardir.backend.kernels.attention.masked import KnownMasks, kernel_for, needs_tiles
from shardir.backend.kernels.attention.rectangles import ScoresSize
from shardir.backend.kernels.attention.varlen import Segmented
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
class _AttentionRunner:
    """Runs one attention op, forward or backward, for one set of values of the symbols."""

    env: Env
    settings: KernelSettings
    band: Band
    relations: Sequence[str]
    backends: str
    isolates: bool

    def __call__(
        self, known: KnownMasks | None, saved: Sequence[Tensor], *operands: Tensor
    ) -> tuple[Tensor, ...]:
        """`saved` is empty for a forward. For a backward it has `grad`, `out` and `lse`."""
        q, k, v, attn_mask, dropout_mask, *compared = operands
        x = Operands(q, k, v, attn_mask, dropout_mask, _comparisons(self.relations, compared))
        settings = self.settings
        if q.is_cuda:
            backends = named_backends(self.backends, self.env.sdpa_backends)
            settings = replace(settings, backends=backends)
        kernel, x = kernel_for(x, self.band, known, settings)
        if saved:
            return kernel.backward(x, *saved)
        if self.isolates and not isinstance(kernel, Segmented):
            return isolated(kernel.forward, x)
        return kernel.forward(x)


@lowering(OPS["attention"], OPS["attention_backward"])
def _attention(e: Emitter, op: AtenOp) -> Lowered:
    masks = Masks.of(op)
    saved, qkv = saved_and_qkv(op)
    settings = _settings(e, op, masks)
    scale = scale_of(op)
    operands = *qkv, masks.attn_mask, masks.dropout_mask, *_compared(masks)
    arguments = _known_masks(e, op, masks), saved, *operands

    def build(values: Values) -> _AttentionRunner:
        own = replace(settings, scale=evaluate(scale, values))
        band = Band(*evaluate(masks.band, values))
        how = op.arg("compare", ()), op.arg("backends", ""), op.arg("isolate", False)
        return _AttentionRunner(e.env, own, band, *how)

    if symbols := symbols_in([masks.band, scale]):
        current = e.symbols.derived(build, symbols)
        return e.opaque(lambda *given: current()(*given), *arguments)
    # Compiled code would fix what changes between steps: tiles, a seed, and a GPU's kernel.
    varies = needs_tiles(masks.band, bool(masks.comparisons), settings) or settings.generator
    if varies or e.env.device.type == "cuda":
        return e.opaque(build({}), *arguments)
    return e.call(build({}), *arguments)


@lowering(OPS["merge_attention"])
def _merge_attention(e: Emitter, op: AtenOp) -> Lowered:
    dtype = DTYPES[tensor_of(op.results[0]).dtype]
    return e.call(partial(_merged, dtype, bool(op.arg("is_last"))), *op.operands)


def saved_and_qkv(op: AtenOp) -> tuple[list[SSAValue], Sequence[SSAValue]]:
    """Returns what a backward takes beside the forward's operands, and the query, key and value."""
    if op.name == "aten.attention":
        return [], op.operands[:3]
    grad, *qkv, out, lse = op.operands[:6]
    return [grad, out, lse], qkv


def scale_of(op: AtenOp) -> float:
    if op.arg("scale") is not None:
        return real("float", op.arg("scale"))
    query, _ = query_and_key(op)
    return 1 / real("sqrt", maximum(query.shape[-1], 1))


def _settings(e: Emitter, op: AtenOp, masks: Masks) -> KernelSettings:
    """Returns the op's settings, but for the scale, which may depend on symbols."""
    dropout_p = float(op.arg("dropout_p", 0))
    is_random = dropout_p > 0 and masks.dropout_mask is None
    if is_random and not op.is_random:
        needs = "a 'site' that the forward and the backward share, or a mask"
        raise error_at(op, f"{op.name}: dropout needs {needs}")
    return KernelSettings(
        dropout_p=dropout_p,
        generator=generator_source(e, op) if is_random else None,
        mask_needs_gradient=len(op.results) == 4,
        mask_may_be_trained=_may_be_trained(masks.attn_mask, is_random),
        is_part=op.arg("part") is not None,
    )


def _may_be_trained(mask: SSAValue | None, is_random: bool) -> bool:
    """Whether a backward may need the gradient of `mask`, which limits the choice of kernel."""
    if mask is None or not is_float(tensor_of(mask).dtype):
        return False
    if is_random:
        # The backward may be in another function, out of sight, and must get the same kernel.
        return True
    users = (use.operation for use in mask.uses)
    return any(user.name == "aten.attention_backward" and len(user.results) == 4 for user in users)


def _known_masks(e: Emitter, op: AtenOp, masks: Masks) -> fx.Node | None:
    """Returns the node of the op's `KnownMasks`, or None if knowing them could not help.

    Ops with the same masks share that node.
    """
    padding = masks.attn_mask if _is_padding(masks.attn_mask) else None
    is_cuda = e.env.device.type == "cuda"
    if not is_cuda and not _may_run_in_slices(e, op, masks):
        return None
    has_values = padding is not None or bool(masks.comparisons)
    if has_values and e.is_recorded:  # a CUDA graph would fix what the host made of one batch
        return None
    if not has_values and masks.band.lowest is None:  # the dense kernels take a triangle
        return None
    query, key = query_and_key(op)
    sizes = (query.shape[0], query.shape[2], key.shape[2]), tuple(masks.band)
    return _shared_known(e, sizes, op.arg("compare", ()), [padding, *_compared(masks)])


def _shared_known(
    e: Emitter, sizes: tuple[Any, Any], relations: Sequence[str], values: Sequence[SSAValue | None]
) -> fx.Node:
    """Emits the `KnownMasks` of a padding mask, or None, and the compared values, once a step."""
    identity = KnownMasks, sizes, relations, *values
    if identity in e.shared:
        return e.shared[identity]
    build = partial(_build_known, e.env.device, relations)
    given = [value for value in values if value is not None]
    if e.is_of_block and all(isinstance(value, BlockArgument) for value in given):
        places = [value.index if isinstance(value, BlockArgument) else None for value in values]
        node = e.ask_caller(
            lambda caller, operands: _shared_known(
                caller, sizes, relations, [None if i is None else operands[i] for i in places]
            )
        )
    elif given:
        read = partial(on_host, e) if e.env.device.type == "cuda" else e.__getitem__
        padding, *compared = [None if value is None else read(value) for value in values]
        node = e.opaque(build, *sizes, padding, compared)
    else:  # a window alone is the same at every step, so a CUDA graph can hold its offsets
        node = e.opaque(e.symbols.derived(lambda values: build(*evaluate(sizes, values)), sizes))
    e.shared[identity] = node
    return node


def _may_run_in_slices(e: Emitter, op: AtenOp, masks: Masks) -> bool:
    """Whether an op has comparisons on the CPU, and no dropout or mask that slices cannot take."""
    has_other_mask = masks.attn_mask is not None and not _is_padding(masks.attn_mask)
    is_plain = not has_other_mask and not op.arg("dropout_p", 0)
    return e.env.device.type == "cpu" and bool(masks.comparisons) and is_plain


def _build_known(
    device: torch.device,
    relations: Sequence[str],
    size: Sequence[int],
    band: Sequence[int | None],
    padding: Tensor | None = None,
    compared: Sequence[Tensor] = (),
) -> KnownMasks:
    comparisons = _comparisons(relations, compared)
    return KnownMasks(device, ScoresSize(*size), Band(*band), comparisons, padding)


def _is_padding(mask: SSAValue | None) -> bool:
    """Whether a mask is one row of booleans, which all queries share."""
    if mask is None:
        return False
    shape, dtype, _ = tensor_of(mask)
    rows = shape[-2] if len(shape) >= 2 else 1
    return dtype == "i1" and rows == 1


def _compared(masks: Masks) -> list[SSAValue]:
    """Returns the tensors of all comparisons in a flat list, which `_comparisons` pairs up."""
    return [value for each in masks.comparisons for value in (each.by_query, each.by_key)]


def _comparisons(relations: Sequence[str], compared: Sequence[Tensor]) -> list[Comparison[Tensor]]:
    return list(map(Comparison, relations, compared[::2], compared[1::2]))


def _merged(
    dtype: torch.dtype, is_last: bool, out: Tensor, lse: Tensor, *other: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the result of attention over two sets of keys, from the results over each."""
    out = out.to(lse.dtype, copy=True)
    lse = lse.clone()
    merge_(out, lse, *other)
    return out.to(dtype), as_last(lse) if is_last else lse
