"""Fuses the gradient of a cross-entropy, to avoid the one-hot tensor of `nll_loss_backward`.

That tensor has one entry a row. So the softmax's gradient becomes `exp(log_p) * scale` with one
entry of each row corrected, which can take the place of `log_p` in memory.
"""

from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.types import tensor_of
from shardir.passes.fusion.matchers import (
    both_orders,
    is_binary,
    made_by,
    only_use_of,
    replace,
    rooted_at,
    users,
)


class CrossEntropyBackward(RewritePattern):
    """Matches `_log_softmax_backward_data(nll_loss_backward(...), log_p)`, for whole rows."""

    @rooted_at("_log_softmax_backward_data")
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter, /) -> None:
        grad, log_p = op.operands
        one_hot = _one_hot(grad)
        if one_hot is None or not grad.has_one_use() or op.arg("dim") not in (1, -1):
            return
        if grad.type == log_p.type == op.results[0].type:
            entries = _entries(one_hot)
            probabilities = Builder(op).aten("exp", log_p)
            replace(rewriter, op, _corrected(op, probabilities, entries.values, entries))


class SplitCrossEntropyBackward(RewritePattern):
    """Matches `grad - exp(log_p) * sum(grad)`, the same gradient for a split vocabulary.

    An all-reduce may follow the sum.
    """

    @rooted_at("sub")
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter, /) -> None:
        grad = op.operands[0]
        one_hot = _one_hot(grad) if is_binary(op) and grad.type == op.results[0].type else None
        if one_hot is None:
            return
        sums = [
            user
            for user in users(grad, "sum")
            if user.arg("dim") == (1,) and _is_column(user.results[0], grad)
        ]
        has_other_uses = grad.uses.get_length() != len(sums) + 1
        if has_other_uses:
            return
        for probabilities, total in both_orders(only_use_of(op.operands[1], "mul")):
            if probabilities.type == grad.type and _is_column(total, grad):
                entries = _entries(one_hot)
                total = entries.values if total.owner in sums else total
                for row_sum in sums:
                    replace(rewriter, row_sum, entries.values)
                return replace(rewriter, op, _corrected(op, probabilities, total, entries))


class _Entries(NamedTuple):
    """The one entry of each row of the one-hot tensor, as `[rows, 1]`. An ignored row has the value
    0.
    """

    columns: SSAValue
    values: SSAValue


def _one_hot(value: SSAValue) -> AtenOp | None:
    """Returns the op that made `value`, if it is a one-hot gradient that may be made sparse."""
    op = made_by(value, "nll_loss_backward", reduction=0)
    if op is None or len(op.operands) != 4:  # the fifth would be the weights of the classes
        return None
    shape, dtype, _ = tensor_of(value)
    # In a narrower dtype the correction would cancel digits that torch's own kernel keeps.
    return op if len(shape) == 2 and 0 not in shape and dtype in ("f32", "f64") else None


def _is_column(value: SSAValue, matrix: SSAValue) -> bool:
    like = tensor_of(matrix)
    return tensor_of(value) == like._replace(shape=(like.shape[0], 1))


def _entries(one_hot: AtenOp) -> _Entries:
    """Emits the column and the value of each row's entry, from the one-hot op's operands."""
    b = Builder(one_hot)
    grad, _, target, _ = one_hot.operands
    ignored = b.aten("eq", target, other=one_hot.arg("ignore_index"), dtype="i1")
    columns = b.aten(
        "masked_fill", b.aten("to", target, dtype="i64"), ignored, value=0, dtype="i64"
    )
    values = b.aten(
        "masked_fill", b.aten("neg", grad), ignored, value=0, dtype=tensor_of(grad).dtype
    )
    shape = (*tensor_of(target).shape, 1)
    return _Entries(b.aten("view", columns, shape=shape), b.aten("view", values, shape=shape))


def _corrected(
    before: AtenOp, probabilities: SSAValue, total: SSAValue, entries: _Entries
) -> SSAValue:
    """Emits `one_hot - probabilities * total` before an op, with the one-hot term scattered in."""
    b = Builder(before)
    dense = b.aten("mul", probabilities, b.aten("neg", total))
    return b.aten("scatter_add", dense, *entries, dim=1)
