"""Fuses a product and a sum into one kernel.

Biases, residuals and gradient accumulation after a matmul become `addmm`, and the rest `addcmul`.
"""

import math

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.layout import Shape
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.passes.fusion.matchers import (
    both_orders,
    input_of,
    is_near,
    made_by,
    only_use_of,
    replace,
    rooted_at,
)


class Addmm(RewritePattern):
    """`mm(a, b) + term` becomes `addmm(term, a, b)`. The product may be reshaped or transposed on
    its way.
    """

    @rooted_at("add")
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter, /) -> None:
        for term, product in both_orders(op if _has_one_float_dtype(op) else None):
            transpose = only_use_of(product, "permute", dims=(1, 0))
            rearranged = only_use_of(product, "view") or transpose
            mm = only_use_of(input_of(rearranged) or product, "mm")
            if mm is None or product.type != op.results[0].type or not is_near(mm, op):
                continue
            emit = _add_to_transposed if transpose else _add_to_product
            total = emit(op, mm, term)
            if total is not None:
                return replace(rewriter, op, total)


class Addcmul(RewritePattern):
    """`a * b + term` becomes `addcmul(term, a, b)`."""

    @rooted_at("add")
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter, /) -> None:
        for product, term in both_orders(op if _has_one_float_dtype(op) else None):
            mul = only_use_of(product, "mul")
            if mul is None or len(mul.operands) != 2 or product.type != op.results[0].type:
                continue
            if _has_one_float_dtype(mul) and is_near(mul, op):
                return replace(rewriter, op, Builder(op).aten("addcmul", term, *mul.operands))


def _has_one_float_dtype(op: AtenOp) -> bool:
    dtype = tensor_of(op.results[0]).dtype
    return is_float(dtype) and all(tensor_of(operand).dtype == dtype for operand in op.operands)


def _add_to_product(add: AtenOp, mm: AtenOp, term: SSAValue) -> SSAValue | None:
    """Emits `mm(a, b) + term` as `addmm`, if `term` is as large as the product, or is one row."""
    b = Builder(add)
    shape = tensor_of(add.results[0]).shape
    flat = tensor_of(mm.results[0]).shape
    term_shape = tensor_of(term).shape
    if term_shape == shape:
        term = _viewed(b, term, flat)
    elif term_shape[-1:] == shape[-1:] == flat[-1:] and math.prod(term_shape) == flat[-1]:
        term = _viewed(b, term, flat[-1:])
    else:
        return None
    return _viewed(b, b.aten("addmm", term, *mm.operands, shape=flat), shape)


def _add_to_transposed(add: AtenOp, mm: AtenOp, term: SSAValue) -> SSAValue | None:
    """Emits `mm(a, b).T + term` as `addmm(term, b.T, a.T)`, if `term` is not broadcast."""
    b = Builder(add)
    shape = tensor_of(add.results[0]).shape
    if tensor_of(term).shape != shape:
        return None
    left, right = mm.operands
    return b.aten("addmm", term, _transposed(b, right), _transposed(b, left), shape=shape)


def _viewed(b: Builder, value: SSAValue, shape: Shape) -> SSAValue:
    value = input_of(made_by(value, "view")) or value
    return value if tensor_of(value).shape == shape else b.aten("view", value, shape=shape)


def _transposed(b: Builder, value: SSAValue) -> SSAValue:
    original = input_of(made_by(value, "permute", dims=(1, 0)))
    return original or b.aten("permute", value, shape=tensor_of(value).shape[::-1], dims=[1, 0])
