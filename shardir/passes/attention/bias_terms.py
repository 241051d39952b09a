"""Reads an additive mask as the boolean mask that it stands for.

That works for a bias that holds only zeros, for keys that are seen, and very low numbers.
"""

import math
from typing import NamedTuple

from xdsl.ir import SSAValue

from shardir.dialects.aten.attention_masks import Band, Comparison
from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import tensor_of
from shardir.passes.attention.mask_terms import (
    Term,
    is_matrix,
    outside,
    terms_of,
    through_view,
    triangle,
)

_LOWEST_FINITE = {"f16": -65504.0, "bf16": -3.3e38, "f32": -3.3e38, "f64": -3.3e38}
"""`finfo.min`, or a little more."""


class MaskTerms(NamedTuple):
    """A mask of any dtype, as a conjunction."""

    terms: list[Term]
    """Where they all hold, the bias is zero."""
    is_finite: bool
    """Whether hidden keys can get a finite number, so a query that sees none does not get zeros."""


def mask_terms_of(b: AtenBuilder, mask: SSAValue) -> MaskTerms | None:
    """Returns the terms of a boolean or additive mask, or None for a bias with other values.

    `b` emits the small tensors that some terms need.
    """
    op = mask.owner
    dtype = tensor_of(mask).dtype
    if dtype == "i1":
        return MaskTerms(terms_of(b, mask), is_finite=False)
    if not isinstance(op, AtenOp) or dtype not in _LOWEST_FINITE:
        return None
    if fill_of(mask) == 0:
        return MaskTerms([], is_finite=False)
    if op.name in ("aten.where", "aten.masked_fill"):
        return _selected(b, op)
    if op.name in ("aten.tril", "aten.triu") and is_matrix(mask):
        return _hidden_by(fill_of(op.operands[0]), dtype, outside([triangle(op)]))
    reads_floats = all(tensor_of(operand).dtype in _LOWEST_FINITE for operand in op.operands)
    if not op.operands or not reads_floats:
        return None
    if op.name == "aten.add" and len(op.operands) == 2 and op.arg("alpha", 1) == 1:
        return _both(*(mask_terms_of(b, operand) for operand in op.operands))
    if op.name not in ("aten.expand", "aten.to", "aten.view"):
        return None
    inner = mask_terms_of(b, op.operands[0])
    if inner is None:
        return None
    terms = _viewed(b, op, inner.terms) if op.name == "aten.view" else inner.terms
    return None if terms is None else MaskTerms(terms, inner.is_finite)


def _viewed(b: AtenBuilder, op: AtenOp, terms: list[Term]) -> list[Term] | None:
    """Returns the terms of a view's result, from those of its operand.

    If the view moves the last dims, as in `padding[:, None, None]`, then the operand's last dims
    were not the scores'. Its terms then become plain tensors, and are viewed as it is.
    """
    if (kept := through_view(b, op, terms)) is not None:
        return kept
    tensors: list[SSAValue] = []
    for term in terms:
        if isinstance(term, Band):
            return None
        if isinstance(term, Comparison):
            term = b.aten(term.relation, term.by_key, term.by_query, dtype="i1")
        tensors.append(term)
    source = tensor_of(op.operands[0]).shape
    target = tensor_of(op.results[0]).shape
    return [b.aten("view", b.aten("expand", x, shape=source), shape=target) for x in tensors]


def _selected(b: AtenBuilder, op: AtenOp) -> MaskTerms | None:
    """Reads a `where` or `masked_fill` that picks a low number or another mask, or zero."""
    dtype = tensor_of(op.results[0]).dtype
    if op.name == "aten.where" and len(op.operands) == 3:
        condition = op.operands[0]
        if_true = fill_of(op.operands[1])
        otherwise = op.operands[2]
    elif op.name == "aten.masked_fill" and len(op.operands) == 2:
        condition = op.operands[1]
        if_true = op.arg("value")
        otherwise = op.operands[0]
    else:
        return None
    if if_true == 0:
        return _hidden_by(fill_of(otherwise), dtype, terms_of(b, condition))
    hidden_where_true = _hidden_by(if_true, dtype, terms_of(b, condition, negated=True))
    return _both(hidden_where_true, mask_terms_of(b, otherwise))


def _hidden_by(fill: object, dtype: str, terms: list[Term] | None) -> MaskTerms | None:
    """Returns the mask that holds `fill` outside `terms`, if that is low enough to hide a key."""
    is_low = type(fill) is float and fill <= _LOWEST_FINITE[dtype]
    return MaskTerms(terms, fill != -math.inf) if is_low and terms is not None else None


def _both(one: MaskTerms | None, other: MaskTerms | None) -> MaskTerms | None:
    """Returns the mask under which a key is seen only if both masks let it be."""
    if one is None or other is None:
        return None
    return MaskTerms(one.terms + other.terms, one.is_finite or other.is_finite)


def fill_of(value: SSAValue) -> float | None:
    """Returns the number that a value is filled with, or None if it is no fill."""
    op = value.owner
    return op.arg("fill_value") if isinstance(op, AtenOp) and op.name == "aten.full" else None
