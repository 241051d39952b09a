"""Moves all loads and stores of state into a program's entry function, before it is lowered.

States are changed in place, and only the entry function can tell when an old value is dead.
"""

from __future__ import annotations

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, SSAValue

from shardir.backend.lowering.symbol_values import symbols_used_by
from shardir.dialects.annotations import MICROBATCH, SITE
from shardir.dialects.attributes import to_attr
from shardir.dialects.builder import erase
from shardir.dialects.dist.mesh import MICROBATCH_AXIS
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.module import return_of
from shardir.dialects.sizes import SymbolicError


def lift_state(entry: FuncOp, functions: dict[str, FuncOp]) -> None:
    """Inlines the callees that store state, and passes the others what they load as arguments."""
    lifted: dict[str, list[LoadOp]] = {}
    for call in [op for op in entry.body.block.ops if isinstance(op, CallOp)]:
        name = call.callee.string_value()
        if any(isinstance(op, StoreOp) for op in functions[name].body.block.ops):
            _inline(call, functions[name])
            continue
        if name not in lifted:
            lifted[name] = _loads_to_arguments(functions[name].body.block)
        loads = [load.clone() for load in lifted[name]]
        entry.body.block.insert_ops_before(loads, call)
        call.operands = [*call.operands, *(load.results[0] for load in loads)]


def _inline(call: CallOp, callee: FuncOp) -> None:
    assert call.parent is not None
    values: dict[SSAValue, SSAValue] = dict(zip(callee.body.block.args, call.operands, strict=True))
    for op in list(callee.body.block.ops)[:-1]:
        copy = op.clone(values)
        if any(symbol.name == MICROBATCH_AXIS for symbol in symbols_used_by(copy)):
            raise SymbolicError("the size of a microbatch in a function that writes state")
        if SITE.is_on(copy):
            # No call is left to tell a random op which microbatch it draws for.
            microbatch = call.attributes.get(MICROBATCH.name, to_attr(0))
            copy.attributes.setdefault(MICROBATCH.name, microbatch)
        call.parent.insert_op_before(copy, call)
    erase(call, [values[value] for value in return_of(callee).operands])


def _loads_to_arguments(block: Block) -> list[LoadOp]:
    """Replaces each load in a block by a new argument, and returns the loads."""
    loads = [op for op in block.ops if isinstance(op, LoadOp)]
    for load in loads:
        erase(load, [block.insert_arg(load.results[0].type, len(block.args))])
    return loads
