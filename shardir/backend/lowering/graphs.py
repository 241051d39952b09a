"""From an fx graph to code, and from a failure in that code back to the op."""

import re
from types import TracebackType

import torch
from torch import fx
from xdsl.ir import Operation


def graph_module(graph: fx.Graph, constants: dict[str, object]) -> fx.GraphModule:
    module = fx.GraphModule(torch.nn.Module(), fx.Graph())
    vars(module).update(constants)  # as plain attributes they cost no call of `Module.__getattr__`
    module.graph = graph
    return module


def failed_op(traceback: TracebackType | None) -> Operation | None:
    """The op whose node was running in the innermost graph of a traceback."""
    op = None
    while traceback is not None:
        module = traceback.tb_frame.f_locals.get("self")
        if isinstance(module, fx.GraphModule) and traceback.tb_frame.f_code is module.forward.__code__:
            lines = module.code.splitlines()[traceback.tb_lineno - 1 :]
            if lines and (match := re.match(r"\s*(\w+) = ", lines[0])):
                op = next((node.meta.get("op") for node in module.graph.nodes if node.name == match[1]), None) or op
        traceback = traceback.tb_next
    return op
