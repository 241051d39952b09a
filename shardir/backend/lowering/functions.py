"""Emits whole functions as graph modules. `calls.py` lowers the calls between them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx
from xdsl.dialects.func import ReturnOp
from xdsl.ir import SSAValue

from shardir.backend.lowering.emitter import Buffer, Emitter, Memory
from shardir.backend.lowering.graphs import graph_module
from shardir.backend.lowering.state import declare_states, finish_stores
from shardir.dialects.dist.types import is_tensor


def finish(e: Emitter) -> fx.GraphModule:
    """Returns the emitted graph as a module that can run, after any compiler has had it."""
    return graph_module(
        e.graph if e.compiler is None else e.compiler(e.graph, e.constants), e.constants
    )


def emit_entry(e: Emitter) -> list[str]:
    """Emits the function that the runtime calls, and returns the names of the states that it uses.

    The function takes its own arguments, and then the tensors of those states.
    """
    for index, argument in enumerate(e.block.args):
        e.memory[argument] = Memory((Buffer(owned=False),))
        e.bind(argument, e.graph.placeholder(f"arg{index}"))
    states = declare_states(e)
    results = [_released(e, value) for value in emit_body(e)]
    finish_stores(e)
    e.graph.output(results)
    return states


def emit_body(e: Emitter) -> Sequence[SSAValue]:
    """Emits all ops of the block, and returns the values that it returns."""
    for op in e.block.ops:
        if isinstance(op, ReturnOp):
            e.op = op
            return op.operands
        e.emit(op)
    return ()


def _released(e: Emitter, value: SSAValue) -> fx.Node:
    """Returns a result in memory that the caller may keep, and that no later step changes."""
    if not is_tensor(value) or e.is_temporary(value):
        return e[value]
    return e.method("clone", e[value])
