"""Drops attention masks that are constants, by computing them and looking at their values.

The pass `fold-masks` does a different job: it reads a mask's structure from the ops that make it.
That also serves masks that depend on the batch, and masks too large to compute. But passes run
without torch, so it cannot tell that a literal table, or a formula that it does not know, is
causal. Only the values show that.
"""

import math
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache

import torch

from shardir.dialects.sizes import is_static
from shardir.frontend.tracing.attention import BACKWARD, FORWARD
from shardir.frontend.tracing.tape import (
    RecordedCall,
    Value,
    evaluate,
    named,
    needed,
    symbols_behind,
    unnamed,
)

_MAX_EVALUATED = 1 << 24
"""A mask is not computed if that takes a tensor with more elements than this."""

_MASK_GRADIENT = 3
"""The position of the mask's gradient among the results of attention's backward."""


class _Pattern(Enum):
    HIDES_NOTHING = auto()
    CAUSAL = auto()
    OTHER = auto()


def drop_constant_masks(calls: Iterable[RecordedCall]) -> None:
    """Removes each constant mask that hides nothing, and turns each causal one into `is_causal`.

    Kernels skip work only for `is_causal`. The attention calls among `calls` are changed in place.
    """
    attentions = {
        call: named(call.op, call.args, call.kwargs)
        for call in calls
        if call.op in (FORWARD, BACKWARD)
    }
    differentiated = {
        args["attn_mask"]
        for call, args in attentions.items()
        if call.op is BACKWARD and call.results[_MASK_GRADIENT]
    }
    pattern_of = cache(_pattern_of)  # the layers of a model share a mask
    for call, args in attentions.items():
        mask = args["attn_mask"]
        if mask is None or mask in differentiated:
            continue
        pattern = pattern_of(mask, args["query"].meta.shape[-2], args["key"].meta.shape[-2])
        if pattern is not _Pattern.OTHER:
            is_causal = args["is_causal"] or pattern is _Pattern.CAUSAL
            changed = args | {"attn_mask": None, "is_causal": is_causal}
            call.args, call.kwargs = unnamed(call.op, changed)
            call.operands.remove(mask)


def _pattern_of(mask: Value, queries: int, keys: int) -> _Pattern:
    """Classifies an additive mask, for scores with that many queries and keys."""
    if not _is_constant(mask) or not is_static((queries, keys)):
        return _Pattern.OTHER
    if max(queries * keys, _largest_intermediate(mask)) > _MAX_EVALUATED:
        return _Pattern.OTHER
    (bias,) = evaluate([mask])
    if not bias.any():
        return _Pattern.HIDES_NOTHING
    should_see = torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril()
    is_hidden = bias <= torch.finfo(bias.dtype).min
    is_causal = torch.where(should_see, bias == 0, is_hidden).all()
    return _Pattern.CAUSAL if is_causal else _Pattern.OTHER


def _is_constant(mask: Value) -> bool:
    is_random = mask.last_draw >= 0
    return not mask.varies and not is_random and not symbols_behind([mask])


def _largest_intermediate(mask: Value) -> int:
    """Returns the number of elements in the largest tensor that computing `mask` makes."""
    made = (value for call in needed([mask]) for value in call.results if value)
    return max((math.prod(value.meta.shape) for value in made), default=0)
