"""Auxiliary results: what a forward kernel gives, beside its output, only for its backward kernel to read.

Their shapes and dtypes differ by device, and a program records the CPU's. So one that goes straight from kernel to
kernel is left as the device made it. One that anything else reads must be what the program says.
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
"""The arguments that CUDA's kernels take in fp32 when the input is half precision. The CPU's take the input's dtype."""


def stays_between_kernels(result: OpResult, module: ModuleOp) -> bool:
    """Whether a result is auxiliary, and only kernels that accept it as the device made it will read it."""
    if result.index == 0:
        return False
    if isinstance(result.op, CallOp):
        return _is_aten_call(result.op) and all(map(_is_aten_call, _readers(result, module)))
    return all(reader.name in STATISTICS for reader in _readers(result, module))


def _is_aten_call(op: Operation) -> bool:
    return isinstance(op, CallOp) and op.arg("target").startswith("aten.")


def _readers(value: SSAValue, module: ModuleOp) -> Iterator[Operation]:
    """The ops that use a value, followed through calls and returns, as from a stage's forward to its backward."""
    pending, seen = [value], {value}
    while pending:
        for use in pending.pop().uses:
            continued = _continuations(use.operation, use.index, module)
            if not continued:
                yield use.operation
            pending += [other for other in continued if other not in seen]
            seen.update(continued)


def _continuations(op: Operation, index: int, module: ModuleOp) -> list[SSAValue]:
    """The values that an operand of a call or a return becomes."""
    if isinstance(op, func.CallOp):
        return [functions_of(module)[op.callee.string_value()].args[index]]
    if isinstance(op, func.ReturnOp) and isinstance(function := op.parent_op(), func.FuncOp):
        calls = (call for call in body_ops(module) if isinstance(call, func.CallOp))
        return [call.results[index] for call in calls if call.callee.string_value() == function.sym_name.data]
    return []
