"""Block functions, which are written for one block and called for each that is like it.

    func.func private @layers.forward(%x: ...) -> ... attributes {block = ["layers.0"], site = 0}
    %y = func.call @layers.forward(%x) {block = ["layers.7"], site = 14} : ...

The call runs the body with `layers.7` in place of `layers.0` in each origin and each state's name,
and with the sites of its random ops moved up by 14. A function with no random op has no `site`.
"""

from collections.abc import Iterator
from typing import TypeGuard

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, Operation

from shardir.dialects.annotations import BLOCK, SITE
from shardir.dialects.blocks.renaming import Renaming, state_of
from shardir.support.errors import ShardirError


def is_block_call(op: Operation) -> TypeGuard[CallOp]:
    """Returns whether an op runs a block function."""
    return BLOCK.name in op.attributes and isinstance(op, CallOp)


def block_functions(module: ModuleOp) -> dict[str, FuncOp]:
    """Returns a module's block functions by name. A flat or a folded program has none."""
    functions = (op for op in module.ops if BLOCK.name in op.attributes)
    return {op.sym_name.data: op for op in functions if isinstance(op, FuncOp)}


def renaming_for(call: CallOp, callee: FuncOp) -> Renaming:
    """Returns what turns the ops of a block function into those that one call runs."""
    site_offset = SITE.get(call, 0) - SITE.get(callee, 0)
    return Renaming(BLOCK.get(callee, ()), BLOCK.get(call, ()), site_offset)


def check_block_call(call: CallOp, callee: FuncOp) -> None:
    """Refuses a call unless it names as many blocks as its callee does."""
    wanted = len(BLOCK.get(callee, ()))
    given = len(BLOCK.get(call, ()))
    if wanted != given:
        raise ShardirError(f"{call.callee} names {wanted} blocks, but the call names {given}")
    if wanted and any(isinstance(op, CallOp) and BLOCK.is_on(op) for op in callee.walk()):
        raise ShardirError(f"{call.callee} is a block function, and so cannot call one")


def state_ops(block: Block, callees: dict[str, FuncOp]) -> Iterator[tuple[Operation, str]]:
    """Yields each op that names a state, with that name, also in the `callees` that it calls.

    An op of a block function comes once for each call, under that call's name for the state.
    """
    inside: dict[str, list[tuple[Operation, str]]] = {}
    for op in block.ops:
        if "state" in op.attributes and (state := state_of(op)) is not None:
            yield op, state
        elif type(op) is CallOp and (name := op.callee.string_value()) in callees:
            if name not in inside:
                inside[name] = list(state_ops(callees[name].body.block, {}))
            rename = renaming_for(op, callees[name]).name
            yield from ((inner, rename(state)) for inner, state in inside[name])
