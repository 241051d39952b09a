"""An additive mask that holds only zeros and very low numbers, as the terms of the boolean mask that it stands for."""

import math
from typing import NamedTuple

from xdsl.ir import SSAValue

from shardir.dialects.aten.attention_masks import Band, Comparison
from shardir.dialects.aten.builder import AtenBuilder
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import tensor_of
from shardir.passes.attention.mask_terms import Term, is_matrix, outside, terms_of, through_view, triangle

_LOWEST_FINITE = {"f16": -65504.0, "bf16": -3.3e38, "f32": -3.3e38, "f64": -3.3e38}
"""`finfo.min`, or a little more."""


class Hiding(NamedTuple):
    terms: list[Term]
    """Where they all hold, the bias is zero."""
    is_finite: bool
    """Some hidden keys get a finite number, so a query that sees no key does not get zeros."""


def hiding_of(b: AtenBuilder, mask: SSAValue) -> Hiding | None:
    op, dtype = mask.owner, tensor_of(mask).dtype
    if dtype == "i1":
        return Hiding(terms_of(b, mask), False)
    if not isinstance(op, AtenOp) or dtype not in _LOWEST_FINITE:
        return None
    if _fill_of(mask) == 0:
        return Hiding([], False)
    if op.name in ("aten.where", "aten.masked_fill"):
        return _selected(b, op)
    if op.name in ("aten.tril", "aten.triu") and is_matrix(mask):
        return _hidden_by(_fill_of(op.operands[0]), dtype, outside([triangle(op)]))
    if not op.operands or any(tensor_of(operand).dtype not in _LOWEST_FINITE for operand in op.operands):
        return None
    if op.name == "aten.add" and len(op.operands) == 2 and op.arg("alpha", 1) == 1:
        return _both(*(hiding_of(b, operand) for operand in op.operands))
    if op.name not in ("aten.expand", "aten.to", "aten.view") or (inner := hiding_of(b, op.operands[0])) is None:
        return None
    terms = _viewed(b, op, inner.terms) if op.name == "aten.view" else inner.terms
    return None if terms is None else Hiding(terms, inner.is_finite)


def _viewed(b: AtenBuilder, op: AtenOp, terms: list[Term]) -> list[Term] | None:
    """If the view moves the last dims, as in `padding[:, None, None]`, they were not the scores' in its operand."""
    if (kept := through_view(b, op, terms)) is not None:
        return kept
    tensors = [b.aten(x.relation, x.by_key, x.by_query, dtype="i1") if isinstance(x, Comparison) else x for x in terms]
    if any(isinstance(tensor, Band) for tensor in tensors):
        return None
    source, target = tensor_of(op.operands[0]).shape, tensor_of(op.results[0]).shape
    return [b.aten("view", b.aten("expand", x, shape=source), shape=target) for x in tensors if isinstance(x, SSAValue)]


def _selected(b: AtenBuilder, op: AtenOp) -> Hiding | None:
    """A choice between a low number and another mask, or between zero and a low number."""
    dtype = tensor_of(op.results[0]).dtype
    if op.name == "aten.where" and len(op.operands) == 3:
        condition, if_true, otherwise = op.operands[0], _fill_of(op.operands[1]), op.operands[2]
    elif op.name == "aten.masked_fill" and len(op.operands) == 2:
        condition, if_true, otherwise = op.operands[1], op.arg("value"), op.operands[0]
    else:
        return None
    if if_true == 0:
        return _hidden_by(_fill_of(otherwise), dtype, terms_of(b, condition))
    return _both(_hidden_by(if_true, dtype, terms_of(b, condition, negated=True)), hiding_of(b, otherwise))


def _hidden_by(fill: object, dtype: str, terms: list[Term] | None) -> Hiding | None:
    is_low = type(fill) is float and fill <= _LOWEST_FINITE[dtype]
    return Hiding(terms, fill != -math.inf) if is_low and terms is not None else None


def _both(one: Hiding | None, other: Hiding | None) -> Hiding | None:
    return one and other and Hiding(one.terms + other.terms, one.is_finite or other.is_finite)


def _fill_of(value: SSAValue) -> float | None:
    op = value.owner
    return op.arg("fill_value") if isinstance(op, AtenOp) and op.name == "aten.full" else None
