"""Lowers any op of the `aten` dialect that has no lowering of its own, from its kernel's schema."""

from typing import Any

import torch
from torch import fx
from xdsl.ir import OpResult, SSAValue

from shardir.backend.lowering import pointwise
from shardir.backend.lowering.auxiliary import STATISTICS, stays_between_kernels
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.backend.lowering.randomness import emit_random_op
from shardir.backend.lowering.schemas import KernelCall, kernel_call_of, parameters_of
from shardir.dialects.aten.kernels import ACCUMULATE, TAKE_ANY_STRIDES
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist.types import tensor_of
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.kernels import Overload, binding_of, schema_of

_HALF = ("f16", "bf16")


@lowering(AtenOp)
def call_kernel(e: Emitter, op: AtenOp) -> Lowered:
    """Emits the call of an op's kernel, in place where an operand is dead."""
    if op.is_random:
        return emit_random_op(e, op)
    call = kernel_call_of(op, e.env.device)
    name = op.name.removeprefix("aten.")
    if op.definition.view:
        for result in op.results:
            e.share(result, op.operands[0])
    elif op.is_pointwise and pointwise.needs_another_default_dtype(op):
        return pointwise.emit_with_default_dtype(e, op, call)
    elif torch.Tag.pointwise in call.overload.tags and len(op.results) == 1:
        return pointwise.emit(e, op, call)
    elif name in ACCUMULATE and _may_accumulate_in_place(e, op, call):
        return e.method(f"{name}_", e[op.operands[0]], *call.args[1:], **call.kwargs)
    elif name not in TAKE_ANY_STRIDES:
        call = call._replace(args=contiguous(e, call.args))
    return _emit_plain_call(e, op, call)


def _may_accumulate_in_place(e: Emitter, op: AtenOp, call: KernelCall) -> bool:
    return pointwise.can_hold_result(e, op, op.operands[0]) and call.args[0] is op.operands[0]


def _emit_plain_call(e: Emitter, op: AtenOp, call: KernelCall) -> list[fx.Node]:
    """Calls the kernel, and mends the results whose types differ from the program's."""
    name = op.name.removeprefix("aten.")
    if op.name in STATISTICS and e.env.device.type == "cuda":
        call = _with_wide_statistics(e, op, call)
    # Torch's Python bindings are faster to call than its overloads, but take no None in a list.
    has_gaps = any(isinstance(arg, list) and None in arg for arg in call.args)
    kernel = call.overload if has_gaps else binding_of(name) or call.overload
    nodes = result_nodes(e, op, call.overload, e.call(kernel, *call.args, **call.kwargs))
    if name == "_native_batch_norm_legit_functional":
        # The last results are the new running statistics, which torch's shape function widens.
        for result in op.results[3:]:
            dtype = DTYPES[tensor_of(result).dtype]
            nodes[result.index] = e.method("to", nodes[result.index], dtype=dtype)
    if e.env.device.type == "cpu" or op.definition.view:
        return nodes
    return [_as_typed(e, result, node) for result, node in zip(op.results, nodes, strict=True)]


def _with_wide_statistics(e: Emitter, op: AtenOp, call: KernelCall) -> KernelCall:
    """Casts the saved statistics that a norm's backward takes to fp32, as CUDA needs them."""
    if tensor_of(op.operands[1]).dtype not in _HALF:
        return call
    names = (parameter.name for parameter in parameters_of(call.overload))
    args = [
        e.method("float", arg) if name in STATISTICS[op.name] and arg is not None else arg
        for name, arg in zip(names, call.args, strict=False)
    ]
    return call._replace(args=args)


def _as_typed(e: Emitter, result: OpResult, node: fx.Node) -> fx.Node:
    """Returns an auxiliary result with the type that the CPU's kernel gives: see `auxiliary.py`.

    CUDA's norms give their statistics in fp32, and in evaluation too, where the CPU's are empty.
    """
    shape, dtype, _ = tensor_of(result)
    if result.index > 0 and 0 in shape:
        return e.empty(result)
    if result.index > 0 and dtype in _HALF and not stays_between_kernels(result, e.module):
        return e.method("to", node, dtype=DTYPES[dtype])
    return node


def contiguous(e: Emitter, argument: Any) -> Any:
    """Returns an argument, or a list of them, with each tensor made contiguous."""
    if isinstance(argument, list):
        return [contiguous(e, item) for item in argument]
    return e.method("contiguous", e[argument]) if isinstance(argument, SSAValue) else argument


def result_nodes(e: Emitter, op: AtenOp, overload: Overload, node: fx.Node) -> list[fx.Node]:
    """Returns a node for each of the op's results, given the node that calls its kernel."""
    returns = schema_of(overload).returns
    if len(returns) == 1 and str(returns[0].type) == "Tensor":
        return [node]
    # The IR leaves out the results that an `output_mask` turns off.
    mask = op.arg("output_mask") if len(op.results) < len(returns) else None
    indices = [i for i, wanted in enumerate(mask) if wanted] if mask else range(len(op.results))
    return [e.item(node, index) for index in indices]
