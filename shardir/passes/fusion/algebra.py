"""Simplifies what autograd's formulas leave behind, such as powers of one and padded slices."""

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.passes.fusion.matchers import (
    input_of,
    is_binary,
    made_by,
    only_use_of,
    replace,
    rooted_at,
)

_MAX_SUM_DEPTH = 3


class SmallPower(RewritePattern):
    """`x ** 1` becomes `x`, and `x ** 2` becomes `x * x`."""

    @rooted_at("pow")
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter, /) -> None:
        x = input_of(op)
        exponent = op.arg("exponent")
        if x is not None and x.type == op.results[0].type and exponent in (1, 2):
            replace(rewriter, op, x if exponent == 1 else Builder(op).aten("mul", x, x))


class ScaleBeforeExpand(RewritePattern):
    """`expand(x) * 2` becomes `expand(x * 2)`, and so does a division."""

    @rooted_at("mul", "div")
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter, /) -> None:
        expand = made_by(op.operands[0], "expand") if len(op.operands) == 1 else None
        if expand is None:
            return
        b = Builder(op)
        result = tensor_of(op.results[0])
        scaled = b.aten(
            op.name.removeprefix("aten."), expand.operands[0], dtype=result.dtype, **op.args
        )
        replace(rewriter, op, b.aten("expand", scaled, shape=result.shape))


class PaddedSlicesToCat(RewritePattern):
    """A sum of slices, each padded with zeros, becomes their `cat` if they cover the dim."""

    @rooted_at("add")
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter, /) -> None:
        result = tensor_of(op.results[0])
        terms = _padded_terms(op, _MAX_SUM_DEPTH) if is_float(result.dtype) else []
        terms.sort(key=lambda term: term.arg("start"))
        if terms and _cover_dim(terms, result.shape):
            slices = [term.operands[0] for term in terms]
            joined = Builder(op).aten("cat", *slices, shape=result.shape, dim=terms[0].arg("dim"))
            replace(rewriter, op, joined)


def _padded_terms(total: AtenOp, depth: int) -> list[AtenOp]:
    """Returns the `slice_backward` ops that an `add` sums, or none if it has any other term."""
    if not is_binary(total):
        return []
    terms: list[AtenOp] = []
    for operand in total.operands:
        found = _terms_of(operand, depth) if operand.type == total.results[0].type else []
        if not found:
            return []
        terms += found
    return terms


def _terms_of(value: SSAValue, depth: int) -> list[AtenOp]:
    padded = only_use_of(value, "slice_backward", step=1)
    if padded and isinstance(padded.arg("start"), int):
        return [padded]
    total = only_use_of(value, "add")
    return _padded_terms(total, depth - 1) if total and depth else []


def _cover_dim(terms: list[AtenOp], shape: tuple[int, ...]) -> bool:
    """Returns whether the slices, in order, cover one dim with no gap and no overlap."""
    dim = terms[0].arg("dim")
    position = 0
    for term in terms:
        if (term.arg("dim"), term.arg("start")) != (dim, position):
            return False
        position += tensor_of(term.operands[0]).shape[dim]
    return position == shape[dim]
