"""Lowers pointwise ops to the cheapest call, which overwrites an operand where one is dead."""

from functools import cache, partial
from typing import Any

import torch
from torch import fx
from xdsl.ir import SSAValue

from shardir.backend.lowering.emitter import Emitter
from shardir.backend.lowering.schemas import KernelCall, find, parameters_of
from shardir.dialects.aten.op import AtenOp
from shardir.dialects.aten.promotion import is_integral
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.dialects.sizes import Symbolic, is_static
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.kernels import Overload, binding_of, schema_of

_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})


def needs_another_default_dtype(op: AtenOp) -> bool:
    """Whether an op makes floats of integers, and torch would now give them another dtype.

    Such floats, as from a division, have torch's default dtype, and the program may have been made
    under another default.
    """
    result = tensor_of(op.results[0]).dtype
    if not is_float(result) or DTYPES[result] == torch.get_default_dtype():
        return False
    return all(is_integral(tensor_of(operand).dtype) for operand in op.operands)


def emit_with_default_dtype(e: Emitter, op: AtenOp, call: KernelCall) -> fx.Node:
    """Emits a call during which torch's default dtype is that of the op's result."""
    dtype = DTYPES[tensor_of(op.results[0]).dtype]
    return e.opaque(partial(_with_default_dtype, dtype, call.overload, call.kwargs), *call.args)


def _with_default_dtype(
    dtype: torch.dtype, kernel: Overload, kwargs: dict[str, Any], *args: Any
) -> torch.Tensor:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return kernel(*args, **kwargs)
    finally:
        torch.set_default_dtype(before)


def emit(e: Emitter, op: AtenOp, call: KernelCall) -> fx.Node:
    """Emits a pointwise op that has one result."""
    name = op.name.removeprefix("aten.")
    if name in _ARITHMETIC and (scalar := _scalar_on_device(e, op, call)):
        call = KernelCall(
            _tensor_overload(call.overload), [call.args[0], scalar], _keywords_of(call)
        )
    if not e.eager:
        return e.call(call.overload, *call.args, **call.kwargs)
    if name in ("add", "sub", "rsub") and len(call.args) == 3:
        # Given by position, `alpha` would match a deprecated signature of torch's binding.
        *sides, alpha = call.args
        call = KernelCall(call.overload, sides, {} if alpha == 1 else {"alpha": alpha})
    if name in _ARITHMETIC and e.env.device.type == "cpu":
        call = _with_wrapped_number(op, call)
    return _emit_reusing_memory(e, op, name, call)


def _emit_reusing_memory(e: Emitter, op: AtenOp, name: str, call: KernelCall) -> fx.Node:
    """Emits `x.add_(y)` if `x` is dead, or else `add(x, y, out=y)` if `y` is, or `add(x, y)`."""
    function = binding_of(name)
    dead = next((value for value in op.operands if can_hold_result(e, op, value)), None)
    if dead is not None and dead is call.args[0] and _has_method_in_place(name, call.overload):
        return e.method(f"{name}_", e[dead], *call.args[1:], **call.kwargs)
    if dead is not None and (variant := _out_variant(call.overload)):
        kernel, keyword = (function, "out") if function and hasattr(torch, name) else variant
        return e.call(kernel, *call.args, **call.kwargs, **{keyword: dead})
    return e.call(function or call.overload, *call.args, **call.kwargs)


def _has_method_in_place(name: str, overload: Overload) -> bool:
    has_kernel = find("aten", f"{name}_", _overload_name(overload)) is not None
    return has_kernel and hasattr(torch.Tensor, f"{name}_")


def _scalar_on_device(e: Emitter, op: AtenOp, call: KernelCall) -> fx.Node | None:
    """Returns the symbolic number in `x * temperature` as a tensor, where that helps.

    Compiled code and CUDA graphs would fix a plain number, but read a tensor anew at each step.
    """
    number = call.args[1]
    is_eager_cpu = e.eager and e.env.device.type == "cpu"
    if not isinstance(number, Symbolic) or is_eager_cpu or not _number_may_be_tensor(op):
        return None
    scalar = e.symbols.scalar(number, DTYPES[tensor_of(op.results[0]).dtype])
    return scalar and e.at_start(scalar)


def _tensor_overload(overload: Overload) -> Overload:
    return getattr(overload.overloadpacket, _overload_name(overload).replace("Scalar", "Tensor"))


def _keywords_of(call: KernelCall) -> dict[str, Any]:
    """Returns the keywords for `_tensor_overload`, which takes `alpha` by keyword only."""
    return call.kwargs | ({"alpha": call.args[2]} if len(call.args) == 3 else {})


def can_hold_result(e: Emitter, op: AtenOp, operand: SSAValue) -> bool:
    """Whether the op may write its result over `operand`."""
    return e.eager and tensor_of(operand) == tensor_of(op.results[0]) and e.owns(operand)


def _number_may_be_tensor(op: AtenOp) -> bool:
    """Whether the op is like `x * 2`, and gives the same if the 2 is a tensor of `x`'s dtype.

    In half precision it does not: kernels compute with a number in fp32, but would round a tensor.
    """
    dtype = tensor_of(op.results[0]).dtype
    keeps_dtype = len(op.operands) == 1 and tensor_of(op.operands[0]).dtype == dtype
    return keeps_dtype and dtype in ("f32", "f64")


def _with_wrapped_number(op: AtenOp, call: KernelCall) -> KernelCall:
    """Makes the number in `x * 2` a tensor, once.

    A CPU kernel would wrap and cast it at each call, which costs more than a small op.
    """
    if not _number_may_be_tensor(op) or not is_static([call.args[1]]):
        return call
    x, number, *rest = call.args
    wrapped = torch.tensor(number, dtype=DTYPES[tensor_of(op.results[0]).dtype], device="cpu")
    return call._replace(args=[x, wrapped, *rest])


def _overload_name(overload: Overload) -> str:
    return schema_of(overload).overload_name or "default"


@cache
def _out_variant(overload: Overload) -> tuple[Overload, str] | None:
    """Returns the overload that writes to a given tensor, and its keyword for that tensor.

    Overloads that torch has generated do not count, since they compute and then copy.
    """
    wanted = [(p.name, p.type) for p in parameters_of(overload)]
    for name in overload.overloadpacket.overloads():
        other = getattr(overload.overloadpacket, name)
        *inputs, out = parameters_of(other) or [None]
        fits = [(p.name, p.type) for p in inputs if p] == wanted and schema_of(other).is_mutable
        if out and fits and torch.Tag.generated not in other.tags:
            return other, out.name
    return None
