"""Generates Python code from an fx graph, and traces a failure in that code back to its op."""

import re
from types import TracebackType

import torch
from torch import fx
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from shardir.dialects.blocks.calls import is_block_call, renaming_for
from shardir.interop.private.fx_sources import forget_source_with

YIELD = "__yield__"
"""A node that calls this method on a value stands for Python's `yield value`."""


def graph_module(graph: fx.Graph, constants: dict[str, object]) -> fx.GraphModule:
    """Returns a module whose `forward` runs `graph`, and is a generator if that has a `YIELD`."""
    module = fx.GraphModule(torch.nn.Module(), fx.Graph())
    forget_source_with(module)
    vars(module).update(constants)  # as plain attributes they cost no call of `Module.__getattr__`
    if any(node.target == YIELD for node in graph.nodes):
        graph.on_generate_code(lambda _: _with_yield)
    module.graph = graph
    forget_source_with(module)
    return module


def _with_yield(lines: list[str]) -> list[str]:
    return [re.sub(rf"(\w+)\.{YIELD}\(\)", r"yield \1", line) for line in lines]


def failed_op(traceback: TracebackType | None) -> Operation | None:
    """Returns the op whose node was running in the innermost graph of a traceback."""
    op = None
    while traceback is not None:
        frame = traceback.tb_frame
        module = frame.f_locals.get("self")
        if isinstance(module, fx.GraphModule) and frame.f_code is module.forward.__code__:
            op = _as_called(_op_at(module, traceback.tb_lineno), op) or op
        traceback = traceback.tb_next
    return op


def _as_called(op: Operation | None, call: Operation | None) -> Operation | None:
    """Returns an op of a block function as `call` runs it, under the name of that call's layer."""
    callee = op and op.parent_op()
    if op and call and isinstance(callee, FuncOp) and is_block_call(call):
        return renaming_for(call, callee).copy(op, ())
    return op


def _op_at(module: fx.GraphModule, line: int) -> Operation | None:
    """Returns the op behind a line of generated code, which starts with its node's name."""
    lines = module.code.splitlines()
    match = re.match(r"\s*(\w+) = ", lines[line - 1]) if line <= len(lines) else None
    if match is None:
        return None
    return next((node.meta.get("op") for node in module.graph.nodes if node.name == match[1]), None)
