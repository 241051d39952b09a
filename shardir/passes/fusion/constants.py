"""Finds the ops that would compute the same in every step, such as rotary tables and masks."""

from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.dialects.blocks.repetition import stack_of_state
from shardir.dialects.blocks.stacks import stacks_of
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import tensor_of
from shardir.dialects.module import states_of, steps_of
from shardir.dialects.sizes import symbols_in

MAX_BYTES = 1 << 22
"""A larger tensor is made again in each step: kept, it would add to the peak."""


def constant_ops(module: ModuleOp, changing: Iterable[str] = ()) -> list[Operation]:
    """Returns the constant ops of one rank's program, in order.

    The back end runs them once, and keeps their results. `changing` names the constant states that
    may be written between steps all the same.
    """
    ops = [op for function in steps_of(module) for op in function.body.block.ops]
    stored = {op.symbol for op in ops if isinstance(op, StoreOp)}
    constants = {name for name, state in states_of(module).items() if state.role == "constant"}
    stacks = stacks_of(module)
    fixed = {
        name for name in constants.difference(stored, changing) if not stack_of_state(stacks, name)
    }
    found: dict[Operation | Block, Operation] = {}
    for op in ops:
        is_source = isinstance(op, LoadOp) and op.symbol in fixed
        is_pure = isinstance(op, AtenOp) and not isinstance(op, CallOp) and not op.is_random
        is_derived = is_pure and all(operand.owner in found for operand in op.operands)
        if (is_source or is_derived) and _is_kept(op):
            found[op] = op
    return list(found.values())


def _is_kept(op: Operation) -> bool:
    """Returns whether an op's results are worth keeping from step to step.

    What depends on a symbol is not, since the next step is likely to have other sizes.
    """
    shapes = [tensor_of(value).shape for value in (*op.operands, *op.results)]
    is_literal = op.name == "aten.constant"
    arguments = list(op.args.values()) if isinstance(op, AtenOp) and not is_literal else []
    if symbols_in([shapes, arguments]):
        return False
    # A literal of any size is kept, since making it again would mean a copy from the host.
    return is_literal or all(tensor_of(value).bytes <= MAX_BYTES for value in op.results)
