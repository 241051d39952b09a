"""Recognising the casts of `torch.autocast`: of state to a narrower type, and of gradients back."""

from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.optim import gradient_markers

_FLOAT_BITS = {"f8E4M3FN": 8, "f8E5M2": 8, "f16": 16, "bf16": 16, "f32": 32, "f64": 64}


def narrows(op: object) -> bool:
    """Returns whether an op casts a floating-point type to one with fewer bits."""
    if not isinstance(op, Operation) or op.name != "aten.to":
        return False
    source_bits = _FLOAT_BITS.get(tensor_of(op.operands[0]).dtype)
    target_bits = _FLOAT_BITS.get(tensor_of(op.results[0]).dtype)
    return source_bits is not None and target_bits is not None and target_bits < source_bits


def is_state_cast(op: object) -> bool:
    """Returns whether an op narrows a state that has just been loaded."""
    return isinstance(op, Operation) and narrows(op) and isinstance(op.operands[0].owner, LoadOp)


def load_behind(value: SSAValue) -> LoadOp | None:
    """Returns the load that `value` is the result of, or a narrower cast of.

    A gather treats the two alike.
    """
    op = value.owner
    if isinstance(op, Operation) and is_state_cast(op):
        op = op.operands[0].owner
    return op if isinstance(op, LoadOp) else None


def gradient_casts(block: Block) -> set[Operation]:
    """Returns the backward phase's casts of terms of a parameter's gradient.

    Only views, sums and the like lie between such a cast and the gradient.
    """
    casts = set[Operation]()
    terms = {marker.gradient for marker in gradient_markers(block)}
    if not terms:
        return casts
    for op in reversed(block.ops):
        if isinstance(op, AtenOp) and not terms.isdisjoint(op.results) and passes_terms_on(op):
            terms.update(op.tensors)
            if op.name == "aten.to" and phase_of(op) == Phase.BACKWARD:
                casts.add(op)
    return casts


def passes_terms_on(op: AtenOp) -> bool:
    """Returns whether an op is linear and sums over no dim, as a view, a cast or an `add` is."""
    rule = op.rule
    return bool(rule.linear) and not rule.reduced(0)
