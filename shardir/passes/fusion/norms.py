"""Replaces an RMS norm that is written out by hand, and its gradient, by torch's two fused ops.

First the bare norm is found, and then it absorbs the weight and the casts around it. Each pattern
is right on its own, so a forward and a backward in different functions still gain. `scale` is the
`rsqrt(...)` of each row, which the forward saves for the backward.
"""

from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.builder import Builder
from shardir.dialects.dist.types import Tensor, tensor_of
from shardir.passes.fusion.matchers import (
    both_orders,
    can_merge,
    input_of,
    made_by,
    only_use_of,
    replace,
    rooted_at,
    through,
    users,
)

FORWARD = "_fused_rms_norm"
BACKWARD = "_fused_rms_norm_backward"


class RmsNorm(RewritePattern):
    """Fuses `x * rsqrt(sum(x ** 2) / n + eps)`."""

    @rooted_at("mul")
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter, /) -> None:
        for x, scale in both_orders(op):
            rsqrt = made_by(scale, "rsqrt")
            if rsqrt is None or not _is_scale_of(scale, x):
                continue
            size = tensor_of(x).shape[-1]
            shifted = only_use_of(input_of(rsqrt), "add", alpha=None, self=None)
            total = through(input_of(shifted), "div", other=size, rounding_mode=None)
            squares = _summed_over_rows(total, x)
            if shifted and len(shifted.operands) == 1 and _is_square(squares, x):
                eps = float(shifted.arg("other"))
                args = {"normalized_shape": [size], "weight": None, "eps": eps}
                y, fused_scale = Builder(rsqrt).op(FORWARD, [x], [x.type, scale.type], **args)
                replace(rewriter, rsqrt, fused_scale)
                return replace(rewriter, op, y)


class RmsNormBackward(RewritePattern):
    """Fuses `grad * scale + correction`, which is how autograd writes the input's gradient.

    A `rest`, which other uses of the input add to that gradient, may stand within the sum.
    """

    @rooted_at("add")
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter, /) -> None:
        for others, correction in both_orders(op):
            found = _correction(correction) if op.results[0].type == correction.type else None
            if found is None:
                continue
            for direct, rest in [(others, None), *both_orders(only_use_of(others, "add"))]:
                if (found.grad, found.scale) in both_orders(only_use_of(direct, "mul")):
                    b = Builder(op)
                    features = tensor_of(found.x).shape[-1:]
                    args = {"normalized_shape": features, "output_mask": [True, False]}
                    (total,) = b.op(BACKWARD, found, [found.x.type], weight=None, **args)
                    if rest is not None:
                        total = b.aten("add", total, rest)
                    return replace(rewriter, op, total)


class WeightIntoBackward(RewritePattern):
    """Gives a bare backward the product with the weight, its casts, and the weight's gradient."""

    @rooted_at(BACKWARD)
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter, /) -> None:
        if len(op.operands) != 3 or len(op.results) != 1 or len(op.arg("normalized_shape")) != 1:
            return
        weighted = _before_widening(op.operands[0])
        x = _before_widening(op.operands[1])
        scale = op.operands[2]
        x_grad = _cast_back(op, x)
        for grad, weight in both_orders(only_use_of(weighted, "mul")):
            if x_grad is None or grad.type != x.type or not _is_weight_of(weight, x):
                continue
            # The weight's gradient is usually the earlier of the two, and its users may stand
            # between them.
            weight_grad = _weight_gradient(grad, weight, op)
            b = Builder(weight_grad or op)
            types = [x.type, weight.type] if weight_grad else [x.type]
            mask = [True, weight_grad is not None]
            args = {"normalized_shape": op.arg("normalized_shape"), "output_mask": mask}
            results = b.op(BACKWARD, [grad, x, scale, weight], types, **args)
            if weight_grad:
                shape = tensor_of(weight_grad.results[0]).shape
                replace(rewriter, weight_grad, b.aten("view", results[1], shape=shape))
            return replace(rewriter, x_grad, results[0])


class WeightIntoForward(RewritePattern):
    """Gives a bare forward the product with the weight, and the casts around it."""

    @rooted_at("mul")
    def match_and_rewrite(self, op: AtenOp, rewriter: PatternRewriter, /) -> None:
        for normed, weight in both_orders(op):
            norm = only_use_of(through(normed, "to") or normed, FORWARD)
            if norm is None or len(norm.operands) != 1 or len(norm.arg("normalized_shape")) != 1:
                continue
            x = _before_widening(norm.operands[0])
            scale = norm.results[1]
            types_fit = normed.type == x.type and _is_weight_of(weight, x)
            if types_fit and _is_unused_between(scale, norm, op):
                args = {name: value for name, value in norm.args.items() if name != "weight"}
                y, fused_scale = Builder(op).op(FORWARD, [x, weight], [x.type, scale.type], **args)
                rewriter.replace_all_uses_with(scale, fused_scale)
                return replace(rewriter, op, y)


class _BackwardOperands(NamedTuple):
    """The operands of the fused backward op, in its order."""

    grad: SSAValue
    x: SSAValue
    scale: SSAValue


def _correction(value: SSAValue) -> _BackwardOperands | None:
    """Matches `expand(sum(grad * x) * -0.5 * scale ** 3) / n * (x ** 1 * 2)`."""
    for spread, doubled in both_orders(only_use_of(value, "mul")):
        x = through(through(doubled, "mul", other=2), "pow", exponent=1)
        if x is None or x.type != value.type or not tensor_of(x).shape:
            continue
        expanded = through(spread, "div", other=tensor_of(x).shape[-1], rounding_mode=None)
        for halved, cubed in both_orders(only_use_of(through(expanded, "expand"), "mul")):
            scale = through(cubed, "pow", exponent=3)
            terms = _summed_over_rows(through(halved, "mul", other=-0.5), x)
            for grad, other in both_orders(only_use_of(terms, "mul")):
                if scale and other is x and grad.type == x.type and _is_scale_of(scale, x):
                    return _BackwardOperands(grad, x, scale)
    return None


def _weight_gradient(grad: SSAValue, weight: SSAValue, backward: AtenOp) -> AtenOp | None:
    """Returns the op that sums `grad * normed` over the rows, if the backward can move up to it."""
    leading = tuple(range(len(tensor_of(grad).shape) - 1))
    if not leading:
        return None
    for product in users(grad, "mul"):
        factors = (
            other for one, other in both_orders(product) if one is grad and other.type == grad.type
        )
        if not any(_is_output_for(normed, backward) for normed in factors):
            continue
        for total in users(product.results[0], "sum"):
            keeps_dtype = tensor_of(total.results[0]).dtype == tensor_of(grad).dtype
            if total.arg("dim") == leading and keeps_dtype:
                return total if can_merge(total, backward, lambda op: op is weight.owner) else None
    return None


def _is_output_for(normed: SSAValue, backward: AtenOp) -> bool:
    """Returns whether a value is the output of the forward that `backward` differentiates.

    It may be a cast of it. Recomputation may also have made that output again from the saved scale,
    or have cast the input again.
    """
    normed = input_of(made_by(normed, "to")) or normed
    forward = made_by(normed, FORWARD)
    (_, x, scale) = backward.operands
    pairs = both_orders(made_by(normed, "mul"))
    if forward is not None and len(forward.operands) == 1:
        pairs = [(forward.operands[0], forward.results[1])]
    return any(
        _before_widening(one) is _before_widening(x) and other is scale for one, other in pairs
    )


def _summed_over_rows(value: SSAValue | None, x: SSAValue) -> SSAValue | None:
    """Returns the tensor of `x`'s type that `value` sums over its last dim."""
    total = only_use_of(value, "sum", keepdim=True)
    last = len(tensor_of(x).shape) - 1
    fits = total and total.arg("dim") in ((-1,), (last,)) and total.operands[0].type == x.type
    return input_of(total) if fits else None


def _is_square(value: SSAValue | None, x: SSAValue) -> bool:
    return through(value, "pow", exponent=2) is x or (x, x) in both_orders(
        only_use_of(value, "mul")
    )


def _is_scale_of(scale: SSAValue, x: SSAValue) -> bool:
    """Returns whether `scale` has one number for each row of `x`, which the kernel can take."""
    shape, dtype, _ = tensor_of(x)
    is_wide_and_filled = dtype in ("f32", "f64") and bool(shape) and 0 not in shape
    return is_wide_and_filled and tensor_of(scale).matches(Tensor((*shape[:-1], 1), dtype))


def _is_weight_of(weight: SSAValue, x: SSAValue) -> bool:
    shape, dtype, _ = tensor_of(x)
    return tensor_of(weight).matches(Tensor(shape[-1:], dtype))


def _is_unused_between(value: SSAValue, earlier: AtenOp, later: AtenOp) -> bool:
    return can_merge(earlier, later, lambda op: value in op.operands)


def _before_widening(value: SSAValue) -> SSAValue:
    """Returns the half-precision value that an fp32 one is a cast of, or else the value."""
    source = input_of(made_by(value, "to"))
    if source is None or tensor_of(value).dtype != "f32":
        return value
    return source if tensor_of(source).dtype in ("bf16", "f16") else value


def _cast_back(op: AtenOp, like: SSAValue) -> AtenOp | None:
    """Returns `op` if it gives the type of `like`, or else its only user if that casts to it."""
    casts = users(op.results[0], "to") if op.results[0].has_one_use() else ()
    return next((each for each in (op, *casts) if each.results[0].type == like.type), None)
