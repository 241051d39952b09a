"""What a step would compute the same each time (rotary tables, masks, fills) is computed once and kept."""

from collections.abc import Iterable

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, SSAValue

from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.base import Op
from shardir.dialects.builder import erase
from shardir.dialects.dist.origin import origin_of, set_origin
from shardir.passes.fusion.constants import constant_ops


class KeptOp(Op):
    """The value at `index` of the list that the block of constants gave."""

    name = "backend.kept"
    kept: list[Tensor]
    source: SSAValue
    """That value, in the block of constants."""


@lowering(KeptOp)
def _kept(e: Emitter, op: KeptOp) -> Lowered:
    e.borrow(op.results[0])
    return e.method("__getitem__", e.constant(op.kept), op.arg("index"))


def hoist_constants(module: ModuleOp, kept: list[Tensor], changing: Iterable[str] = ()) -> Block:
    """Moves constant ops to the block that this returns. Its results must be put in `kept` before the first step."""
    constant = constant_ops(module, changing)
    block, copies, results = Block(), dict[SSAValue, SSAValue](), list[SSAValue]()
    block.add_ops([op.clone(copies) for op in constant])
    for op in reversed(constant):
        for value in op.results:
            if value.first_use is not None and op.parent is not None:
                reader = KeptOp.build([], [value.type], index=len(results))
                reader.kept = kept
                reader.source = copies[value]
                set_origin(reader, origin_of(op))
                op.parent.insert_op_before(reader, op.parent.first_op or op)  # in the middle it would split a segment
                value.replace_all_uses_with(reader.results[0])
                results.append(copies[value])
        erase(op)
    block.add_op(ReturnOp(*results))
    return block
