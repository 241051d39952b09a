"""The ops that would compute the same in every step, such as rotary tables, masks and fills."""

from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import states_of, steps_of
from shardir.dialects.sizes import symbols_in

MAX_BYTES = 1 << 22
"""A larger tensor is made again in each step: kept, it would add to the peak."""


def constant_ops(module: ModuleOp, changing: Iterable[str] = ()) -> list[Operation]:
    """Those of one rank's program, in order. The back end runs them once, and keeps their results."""
    ops = [op for function in steps_of(module) for op in function.body.block.ops]
    stored = {op.symbol for op in ops if isinstance(op, StoreOp)}
    fixed = {name for name, state in states_of(module).items() if state.role == "constant"} - {*stored, *changing}
    found: dict[Operation | Block, Operation] = {}
    for op in ops:
        is_source = isinstance(op, LoadOp) and op.symbol in fixed
        is_pure = isinstance(op, AtenOp) and not isinstance(op, CallOp) and not op.is_random
        if (is_source or (is_pure and all(operand.owner in found for operand in op.operands))) and _is_kept(op):
            found[op] = op
    return list(found.values())


def _is_kept(op: Operation) -> bool:
    """What depends on a symbol is made in each step, as the sizes are likely to be others than in the last."""
    shapes = [tensor_of(value).shape for value in (*op.operands, *op.results)]
    arguments = list(op.args.values()) if isinstance(op, AtenOp) and op.name != "aten.constant" else []
    return not symbols_in([shapes, arguments]) and _is_small(op)


def _is_small(op: Operation) -> bool:
    """A literal counts as small, since making it again would mean a copy from the host."""
    return op.name == "aten.constant" or all(tensor_of(value).bytes <= MAX_BYTES for value in op.results)
