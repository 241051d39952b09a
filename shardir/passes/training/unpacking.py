"""The values that are unpacked from quantized weights, which no pass should keep alive.

Such a value is several times as large as the weight, and cheap to make again.
"""

from collections.abc import Iterable
from typing import cast

from xdsl.ir import Block, Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.origin import Phase, phase_of
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import tensor_of
from shardir.passes.training.repeating import repeat_in_backward

_PACKED = frozenset({"ui8", "i8", "f8E4M3FN", "f8E5M2"})


def unpack_again(block: Block) -> None:
    """Has the backward phase unpack the weights for itself, where it reads the forward's values."""
    unpacked = unpacked_values(block.ops)
    if forward := {value for value in unpacked if _phase(value) == Phase.FORWARD}:
        backward = [op for op in block.ops if op.results and phase_of(op) == Phase.BACKWARD]
        repeat_in_backward(backward, forward)


def _phase(value: SSAValue) -> Phase:
    return phase_of(cast(Operation, value.owner))


def unpacked_values(ops: Iterable[Operation]) -> set[SSAValue]:
    """Returns the values that are computed from state alone, of which some is packed."""
    from_state = set[SSAValue]()
    from_packed = set[SSAValue]()
    unpacked = set[SSAValue]()
    for op in ops:
        if isinstance(op, LoadOp):
            from_state.add(op.result)
            if tensor_of(op.result).dtype in _PACKED:
                from_packed.add(op.result)
        elif _is_pure(op) and from_state.issuperset(op.operands):
            from_state.update(op.results)
            # bitsandbytes can store its 4-bit data in any dtype.
            if op.name == "aten.dequantize_4bit" or not from_packed.isdisjoint(op.operands):
                from_packed.update(op.results)
                unpacked.update(op.results)
    return unpacked


def _is_pure(op: Operation) -> bool:
    return isinstance(op, ReshardOp) or (isinstance(op, AtenOp) and not op.is_random)
