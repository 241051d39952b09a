"""Decides which auxiliary results may keep the types that the device gives them.

An auxiliary result is one that a forward kernel gives, beside its output, only for its backward
kernel to read, such as a norm's mean. Its shape and dtype differ by device, and a program records
the CPU's. So one that goes straight from kernel to kernel is left as the device made it, and one
that anything else reads must be what the program says.
"""

from collections.abc import Iterator

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue

from shardir.dialects.aten.op import CallOp
from shardir.dialects.module import body_ops, functions_of

STATISTICS = {
    "aten.native_layer_norm_backward": ("mean", "rstd"),
    "aten.native_batch_norm_backward": ("save_mean", "save_invstd"),
}
"""The arguments that CUDA takes in fp32 for half-precision input, and the CPU in its dtype."""


def stays_between_kernels(result: OpResult, module: ModuleOp) -> bool:
    """Whether a result is auxiliary, and all its readers accept it as the device made it."""
    if result.index == 0:
        return False
    if isinstance(result.op, CallOp):
        return _is_aten_call(result.op) and all(map(_is_aten_call, _readers(result, module)))
    return all(reader.name in STATISTICS for reader in _readers(result, module))


def _is_aten_call(op: Operation) -> bool:
    return isinstance(op, CallOp) and op.arg("target").startswith("aten.")


def _readers(value: SSAValue, module: ModuleOp) -> Iterator[Operation]:
    """Yields the ops that use a value, following it through calls and returns.

    That is how it gets from a pipeline stage's forward to its backward.
    """
    pending = [value]
    seen = {value}
    while pending:
        for use in pending.pop().uses:
            continued = _continuations(use.operation, use.index, module)
            if not continued:
                yield use.operation
            pending += [other for other in continued if other not in seen]
            seen.update(continued)


def _continuations(op: Operation, index: int, module: ModuleOp) -> list[SSAValue]:
    """Returns the values that an operand of a call or a return becomes. Other ops have none."""
    if isinstance(op, func.CallOp):
        return [functions_of(module)[op.callee.string_value()].args[index]]
    if isinstance(op, func.ReturnOp) and isinstance(function := op.parent_op(), func.FuncOp):
        calls = (call for call in body_ops(module) if isinstance(call, func.CallOp))
        name = function.sym_name.data
        return [call.results[index] for call in calls if call.callee.string_value() == name]
    return []
