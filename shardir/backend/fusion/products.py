"""A sum and a product in one kernel: biases, residuals and gradient accumulation as `addmm`, the rest as `addcmul`."""

import math

from xdsl.ir import SSAValue

from shardir.backend.fusion.matching import Rewrites, first, is_near, made_by, only_for, pairs, replace
from shardir.dialects.aten.op import AtenOp, Definition
from shardir.dialects.builder import Builder
from shardir.dialects.dist.types import is_float, tensor_of, tensor_type
from shardir.dialects.rules.rule import Signature


class AddmmOp(AtenOp):
    name = "aten.addmm"
    definition = Definition(Signature.replicated)


def _add(op: AtenOp) -> None:
    dtype = tensor_of(op.results[0]).dtype
    if is_float(dtype) and all(tensor_of(operand).dtype == dtype for operand in op.operands):
        _ = any(_addmm(op, *pair) for pair in reversed(list(pairs(op)))) or any(_addcmul(op, *p) for p in pairs(op))


def _addmm(op: AtenOp, product: SSAValue, term: SSAValue) -> bool:
    """The product may be reshaped or transposed on its way to the sum."""
    view = only_for(product, "view") or only_for(product, "permute", dims=(1, 0))
    mm = only_for(first(view) or product, "mm")
    if mm is None or product.type != op.results[0].type or not is_near(mm, op):
        return False
    b, (left, right), (shape, dtype, _) = Builder(op), mm.operands, tensor_of(op.results[0])
    flat, term_shape = tensor_of(mm.results[0]).shape, tensor_of(term).shape
    if view and view.name == "aten.permute":
        if term_shape != shape:
            return False
        left, right, flat = _transposed(b, right), _transposed(b, left), shape
    elif term_shape == shape:
        term = _viewed(b, term, flat)
    elif term_shape[-1:] == shape[-1:] == flat[-1:] and math.prod(term_shape) == flat[-1]:
        term = _viewed(b, term, flat[-1:])
    else:
        return False
    total = b.insert(AddmmOp.build([term, left, right], [tensor_type(flat, dtype)])).results[0]
    replace(op, [_viewed(b, total, shape)])
    return True


def _viewed(b: Builder, value: SSAValue, shape: tuple[int, ...]) -> SSAValue:
    value = first(made_by(value, "view")) or value
    return value if tensor_of(value).shape == shape else b.aten("view", value, shape=shape)


def _transposed(b: Builder, value: SSAValue) -> SSAValue:
    original = first(made_by(value, "permute", dims=(1, 0)))
    return original or b.aten("permute", value, shape=tensor_of(value).shape[::-1], dims=[1, 0])


def _addcmul(op: AtenOp, product: SSAValue, term: SSAValue) -> bool:
    mul = only_for(product, "mul")
    if mul is None or len(mul.operands) != 2 or product.type != op.results[0].type or not is_near(mul, op):
        return False
    if any(tensor_of(factor).dtype != tensor_of(product).dtype for factor in mul.operands):
        return False
    replace(op, [Builder(op).aten("addcmul", term, *mul.operands)])
    return True


REWRITES: Rewrites = {"aten.add": _add}
