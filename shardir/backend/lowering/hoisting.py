"""What a step would compute the same each time (rotary tables, masks, fills) is computed once and kept."""

from collections.abc import Container, Iterable

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.backend.lowering.symbols import symbols_used_by
from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.dialects.base import Op
from shardir.dialects.builder import erase
from shardir.dialects.dist.origin import origin_of, set_origin
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import states_of, steps_of

MAX_BYTES = 1 << 22
"""A larger tensor is made again in each step: kept, it would add to the peak."""


class KeptOp(Op):
    """The value at `index` of the list that the block of constants gave."""

    name = "backend.kept"
    kept: list[Tensor]


@lowering(KeptOp)
def _kept(e: Emitter, op: KeptOp) -> Lowered:
    e.borrow(op.results[0])
    return e.method("__getitem__", e.constant(op.kept), op.arg("index"))


def hoist_constants(module: ModuleOp, kept: list[Tensor], changing: Iterable[str] = ()) -> Block:
    """Moves constant ops to the block that this returns. Its results must be put in `kept` before the first step."""
    ops = [op for function in steps_of(module) for op in function.body.block.ops]
    stored = {op.symbol for op in ops if isinstance(op, StoreOp)}
    fixed = {name for name, state in states_of(module).items() if state.role == "constant"} - {*stored, *changing}
    constant = _constant_ops(ops, fixed)
    block, copies, results = Block(), dict[SSAValue, SSAValue](), list[SSAValue]()
    block.add_ops([op.clone(copies) for op in constant])
    for op in reversed(constant):
        for value in op.results:
            if value.first_use is not None and op.parent is not None:
                reader = KeptOp.build([], [value.type], index=len(results))
                reader.kept = kept
                set_origin(reader, origin_of(op))
                op.parent.insert_op_before(reader, op.parent.first_op or op)  # in the middle it would split a segment
                value.replace_all_uses_with(reader.results[0])
                results.append(copies[value])
        erase(op)
    block.add_op(ReturnOp(*results))
    return block


def _constant_ops(ops: Iterable[Operation], fixed: Container[str]) -> list[Operation]:
    found: dict[Operation | Block, Operation] = {}
    for op in ops:
        is_source = isinstance(op, LoadOp) and op.symbol in fixed
        is_pure = isinstance(op, AtenOp) and not isinstance(op, CallOp) and not op.is_random
        if (is_source or (is_pure and all(operand.owner in found for operand in op.operands))) and _is_kept(op):
            found[op] = op
    return list(found.values())


def _is_kept(op: Operation) -> bool:
    """What depends on a symbol is made in each step, as the sizes are likely to be others than in the last."""
    return not symbols_used_by(op) and _is_small(op)


def _is_small(op: Operation) -> bool:
    """A literal counts as small, since making it again would mean a copy from the host."""
    return op.name == "aten.constant" or all(tensor_of(value).bytes <= MAX_BYTES for value in op.results)
