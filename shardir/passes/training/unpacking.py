"""Finding the values that are unpacked from quantized weights, which no pass should keep alive.

Such a value is several times as large as the weight, and cheap to make again.
"""

from collections.abc import Iterable

from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import tensor_of

_PACKED = frozenset({"ui8", "i8", "f8E4M3FN", "f8E5M2"})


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
