"""Takes out of a step what it would compute the same each time: rotary tables, masks and fills.

Those ops run once, in a graph of their own, and the step reads their results from a list.
"""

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
    """Reads item `index` of the list of hoisted results."""

    name = "backend.kept"
    kept: list[Tensor]
    """That list, which is filled before the first step."""
    source: SSAValue
    """The value that the item is, in the block of hoisted ops."""


@lowering(KeptOp)
def _kept(e: Emitter, op: KeptOp) -> Lowered:
    e.borrow(op.results[0])
    return e.item(e.constant(op.kept), op.arg("index"))


def hoist_constants(module: ModuleOp, kept: list[Tensor], changing: Iterable[str] = ()) -> Block:
    """Moves the constant ops of a module to a new block, and returns that block.

    Its results must be put in `kept` before the first step. `changing` names the constant states
    that may not be relied on.
    """
    constant = constant_ops(module, changing)
    block = Block()
    copies = dict[SSAValue, SSAValue]()
    results = list[SSAValue]()
    block.add_ops([op.clone(copies) for op in constant])
    # Backwards, so that a value which only constant ops use has lost its uses by its turn.
    for op in reversed(constant):
        for value in op.results:
            if value.first_use is not None and op.parent is not None:
                reader = KeptOp.build([], [value.type], index=len(results))
                reader.kept = kept
                reader.source = copies[value]
                set_origin(reader, origin_of(op))
                # At the start, since in the middle it would split a compiled segment.
                op.parent.insert_op_before(reader, op.parent.first_op or op)
                value.replace_all_uses_with(reader.results[0])
                results.append(copies[value])
        erase(op)
    block.add_op(ReturnOp(*results))
    return block
