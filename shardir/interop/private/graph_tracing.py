"""Tracing a function into a graph of ATen ops, on torch's fake tensors."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.graph import CodeGen


def trace_without_data(
    function: Callable[..., Any],
    specs: Sequence[tuple[Sequence[int], torch.dtype]],
    decomposed: Collection[object] = (),
) -> fx.GraphModule:
    """Returns a graph in which no op writes, for CPU tensors of these shapes and dtypes.

    Those of the ops in `decomposed` that torch can write in core ATen ops are so written.
    """
    rules: Any = core_aten_decompositions() if decomposed else {}
    table = {op: rule for op, rule in rules.items() if op in decomposed}
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        arguments = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in specs]
        functional = dispatch_functionalize(function, FunctionalTensorMode())
        module = make_fx(lambda *tensors: functional(*tensors), table)(*arguments)
    # make_fx takes `*tensors` for one nested argument, and would have the caller pass a tuple.
    module.graph.set_codegen(CodeGen())
    for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
        node.target = f"arg{index}"
        node._rename(node.target)
    return module
