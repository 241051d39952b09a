"""The casts that `torch.autocast` makes: of state to a narrower type, and of its gradient back again."""

from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.optim import gradient_markers

_BITS = {"f8E4M3FN": 8, "f8E5M2": 8, "f16": 16, "bf16": 16, "f32": 32, "f64": 64}


def narrows(op: object) -> bool:
    """Whether an op is a cast to a floating-point type with fewer bits."""
    if not isinstance(op, Operation) or op.name != "aten.to":
        return False
    source, target = tensor_of(op.operands[0]).dtype, tensor_of(op.results[0]).dtype
    return _BITS.get(target, 64) < _BITS.get(source, 0)


def is_state_cast(op: object) -> bool:
    return isinstance(op, Operation) and narrows(op) and isinstance(op.operands[0].owner, LoadOp)


def load_behind(value: SSAValue) -> LoadOp | None:
    """The load that `value` is the result of, or a narrower cast of. A gather treats the two alike."""
    op = value.owner
    if isinstance(op, Operation) and is_state_cast(op):
        op = op.operands[0].owner
    return op if isinstance(op, LoadOp) else None


def gradient_casts(block: Block) -> set[Operation]:
    """The casts of the backward phase that only views, sums and the like separate from a parameter's gradient."""
    casts, terms = set[Operation](), {marker.gradient for marker in gradient_markers(block)}
    for op in reversed(block.ops) if terms else ():
        if isinstance(op, AtenOp) and not terms.isdisjoint(op.results) and op.rule.linear and not op.rule.reduced(0):
            terms.update(op.tensors)
            if op.name == "aten.to" and phase_of(op) == Phase.BACKWARD:
                casts.add(op)
    return casts
