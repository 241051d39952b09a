"""Pointwise ops. They differ only in the operands that they are linear in."""

import math

from shardir.dialects.aten.labels import broadcast, broadcast_to, dims_of
from shardir.dialects.aten.op import define
from shardir.dialects.rules.rule import Linear, Rule, Signature
from shardir.dialects.sizes import estimate

NONLINEAR = """
    abs sign sgn signbit ceil floor trunc frac round.default,decimals reciprocal sqrt rsqrt
    exp exp2 expm1 log log2 log10 log1p logit logaddexp logaddexp2
    xlogy.Tensor,Scalar_Other,Scalar_Self
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh sinc hypot angle polar complex
    erf erfc erfinv lgamma digamma polygamma i0 igamma igammac mvlgamma
    special_erfcx special_ndtri special_log_ndtr special_entr special_i0e special_i1 special_i1e
    special_xlog1py.default,self_scalar,other_scalar special_zeta.default,self_scalar,other_scalar
    relu gelu silu mish sigmoid softplus elu celu leaky_relu threshold
    hardtanh hardsigmoid hardswish hardshrink softshrink _prelu_kernel
    pow.Tensor_Tensor,Tensor_Scalar,Scalar floor_divide.default,Scalar gcd lcm heaviside nextafter
    remainder.Tensor,Scalar,Scalar_Tensor fmod.Tensor,Scalar copysign.Tensor,Scalar
    maximum minimum fmax fmin clamp.default,Tensor clamp_min.default,Tensor clamp_max.default,Tensor
    lerp.Scalar,Tensor addcmul addcdiv nan_to_num isnan isinf isposinf isneginf frexp.Tensor
    eq.Tensor,Scalar ne.Tensor,Scalar lt.Tensor,Scalar le.Tensor,Scalar
    gt.Tensor,Scalar ge.Tensor,Scalar
    logical_not logical_and logical_or logical_xor bitwise_not
    bitwise_and.Tensor,Scalar,Scalar_Tensor bitwise_or.Tensor,Scalar,Scalar_Tensor
    bitwise_xor.Tensor,Scalar,Scalar_Tensor
    __and__.Tensor,Scalar __or__.Tensor,Scalar __xor__.Tensor,Scalar
    bitwise_left_shift.Tensor,Tensor_Scalar,Scalar_Tensor
    bitwise_right_shift.Tensor,Tensor_Scalar,Scalar_Tensor
    __lshift__.Tensor,Scalar __rshift__.Tensor,Scalar
"""

LINEAR_IN_FIRST = """
    neg deg2rad rad2deg conj_physical native_dropout_backward
    threshold_backward gelu_backward silu_backward mish_backward sigmoid_backward tanh_backward
    logit_backward softplus_backward elu_backward leaky_relu_backward hardtanh_backward
    hardsigmoid_backward hardswish_backward hardshrink_backward softshrink_backward
"""


def pointwise(op: Signature, linear: Linear = ()) -> Rule:
    """Returns the rule of an op that broadcasts its operands, and so may split any dim."""
    dims = dims_of(op.outputs[0])
    if not op.inputs or estimate(broadcast(*op.inputs)) != estimate(op.outputs[0]):
        raise op.mismatch()
    inputs = [broadcast_to(shape, dims) for shape in op.inputs]
    return op.rule((inputs, [dims] * len(op.outputs)), linear=linear, broadcast=True)


define(*NONLINEAR.split())(pointwise)


@define(*LINEAR_IN_FIRST.split())
@define("to", own="(self: Tensor) -> 1")
def linear_in_first(op: Signature) -> Rule:
    return pointwise(op, [[0]])


@define("add.Tensor,Scalar", "sub.Tensor,Scalar", "rsub.Tensor,Scalar")
def add(op: Signature) -> Rule:
    # Partial sums pass through, unless there is a constant, which every rank would add again.
    has_constant = op.args.get("self", 0) != 0 or op.args.get("other", 0) != 0
    return pointwise(op, () if has_constant else "all")


@define("mul.Tensor,Scalar")
def mul(op: Signature) -> Rule:
    return pointwise(op, "each" if _is_finite(op.args.get("other", 1)) else ())


@define("div.Tensor,Scalar,Tensor_mode,Scalar_mode")
def div(op: Signature) -> Rule:
    is_true_division = op.args.get("rounding_mode") is None
    divides_first_operand = "self" not in op.args and op.args.get("other") != 0
    return pointwise(op, [[0]] if is_true_division and divides_first_operand else ())


@define("where.self,ScalarSelf,ScalarOther,Scalar")
def where(op: Signature) -> Rule:
    has_constant = op.args.get("self", 0) != 0 or op.args.get("other", 0) != 0
    return pointwise(op, () if has_constant else [range(1, len(op.inputs))])


@define("masked_fill.Scalar,Tensor")
def masked_fill(op: Signature) -> Rule:
    if len(op.inputs) == 3:  # the value is a tensor
        return pointwise(op, [[0, 2]])
    return pointwise(op, [[0]] if op.args["value"] == 0 else ())


def _is_finite(number: object) -> bool:
    """Returns whether a partial sum may be scaled by `number`.

    A zero term times infinity is NaN, though the sum is not.
    """
    return not isinstance(number, float) or math.isfinite(number)
