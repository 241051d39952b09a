"""Any `aten` op, from its schema, called in the cheapest way and in place where an operand is dead."""

from functools import cache, partial
from typing import Any

import torch
from torch import fx
from xdsl.ir import OpResult, SSAValue

from shardir.backend.lowering.auxiliary import STATISTICS, stays_between_kernels
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.backend.lowering.randomness import emit_random_op
from shardir.backend.lowering.schemas import KernelCall, call_of, find, parameters_of
from shardir.dialects.aten.kernels import ACCUMULATE, TAKE_ANY_STRIDES
from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.dialects.aten.promotion import is_integral
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.dialects.sizes import Symbolic, is_static
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.kernels import Overload, binding_of, schema_of

_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
_HALF = ("f16", "bf16")


@lowering(AtenOp)
def call_kernel(e: Emitter, op: AtenOp) -> Lowered:
    if op.is_random:
        return emit_random_op(e, op)
    call = call_of(op, e.env.device)
    if isinstance(op, CallOp):
        return _foreign(e, op, call)
    name = op.name.removeprefix("aten.")
    if op.definition.view:
        for result in op.results:
            e.share(result, op.operands[0])
    elif op.is_pointwise and _needs_another_default_dtype(op):
        kernel = partial(_with_default_dtype, DTYPES[tensor_of(op.results[0]).dtype], call.overload, call.kwargs)
        return e.opaque(kernel, *call.args)
    elif torch.Tag.pointwise in call.overload.tags and len(op.results) == 1:
        return _pointwise(e, op, name, call)
    elif name in ACCUMULATE and _is_spare(e, op, op.operands[0]) and call.args[0] is op.operands[0]:
        return e.method(f"{name}_", e[op.operands[0]], *call.args[1:], **call.kwargs)
    elif name not in TAKE_ANY_STRIDES:
        call = call._replace(args=_contiguous(e, call.args))
    if op.name in STATISTICS and e.env.device.type == "cuda":
        call = _with_wide_statistics(e, op, call)
    has_gaps = any(isinstance(arg, list) and None in arg for arg in call.args)  # Python's bindings take none
    kernel = call.overload if has_gaps else binding_of(name) or call.overload
    nodes = _results(e, op, call.overload, e.call(kernel, *call.args, **call.kwargs))
    if name == "_native_batch_norm_legit_functional":  # torch's shape function widens the new running statistics
        nodes[3:] = [
            e.method("to", x, dtype=DTYPES[tensor_of(r).dtype]) for x, r in zip(nodes[3:], op.results[3:], strict=True)
        ]
    if e.env.device.type == "cpu" or op.definition.view:
        return nodes
    return [_as_typed(e, result, node) for result, node in zip(op.results, nodes, strict=True)]


def _needs_another_default_dtype(op: AtenOp) -> bool:
    """Integers give floats of torch's default dtype, as in a division. The program may have been made under another."""
    result = tensor_of(op.results[0]).dtype
    is_from_integers = is_float(result) and all(is_integral(tensor_of(operand).dtype) for operand in op.operands)
    return is_from_integers and DTYPES[result] != torch.get_default_dtype()


def _with_default_dtype(dtype: torch.dtype, kernel: Overload, kwargs: dict[str, Any], *args: Any) -> torch.Tensor:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return kernel(*args, **kwargs)
    finally:
        torch.set_default_dtype(before)


def _with_wide_statistics(e: Emitter, op: AtenOp, call: KernelCall) -> KernelCall:
    if tensor_of(op.operands[1]).dtype not in _HALF:
        return call
    names = (parameter.name for parameter in parameters_of(call.overload))
    args = [
        e.method("float", arg) if name in STATISTICS[op.name] and arg is not None else arg
        for name, arg in zip(names, call.args, strict=False)
    ]
    return call._replace(args=args)


def _as_typed(e: Emitter, result: OpResult, node: fx.Node) -> fx.Node:
    """An auxiliary result as the CPU's kernel gives it: CUDA's norms keep statistics in fp32, and in evaluation too."""
    shape, dtype, _ = tensor_of(result)
    if result.index > 0 and 0 in shape:
        return e.empty(result)
    if result.index > 0 and dtype in _HALF and not stays_between_kernels(result, e.module):
        return e.method("to", node, dtype=DTYPES[dtype])
    return node


def _pointwise(e: Emitter, op: AtenOp, name: str, call: KernelCall) -> fx.Node:
    if name in _ARITHMETIC and (scalar := _scalar_on_device(e, op, call)):
        call = KernelCall(_with_tensor(call.overload), [call.args[0], scalar], _keywords_of(call))
    if not e.eager:
        return e.call(call.overload, *call.args, **call.kwargs)
    if name in ("add", "sub", "rsub") and len(call.args) == 3:  # by position, alpha matches a deprecated signature
        call = KernelCall(call.overload, call.args[:2], {} if call.args[2] == 1 else {"alpha": call.args[2]})
    result, args, function = tensor_of(op.results[0]), call.args, binding_of(name)
    if name in _ARITHMETIC and result.dtype in ("f32", "f64") and e.env.device.type == "cpu":
        args = [
            _as_tensor(arg, DTYPES[result.dtype]) if _is_like(op, result.dtype, i) and is_static([arg]) else arg
            for i, arg in enumerate(args)
        ]
    dead = next((value for value in op.operands if _is_spare(e, op, value)), None)
    if (
        dead is not None
        and dead is args[0]
        and find("aten", f"{name}_", _overload_name(call.overload))
        and hasattr(torch.Tensor, f"{name}_")
    ):
        return e.method(f"{name}_", e[dead], *args[1:], **call.kwargs)
    if dead is not None and (variant := _out_variant(call.overload)):
        kernel, keyword = (function, "out") if function and hasattr(torch, name) else variant
        return e.call(kernel, *args, **call.kwargs, **{keyword: dead})
    return e.call(function or call.overload, *args, **call.kwargs)


def _scalar_on_device(e: Emitter, op: AtenOp, call: KernelCall) -> fx.Node | None:
    """The number in `x * temperature` as a tensor, where a plain one would be fixed in compiled code or a CUDA graph.

    Not in half precision, where kernels compute with a number in fp32, but would round a tensor.
    """
    dtype, number = tensor_of(op.results[0]).dtype, call.args[1]
    if not isinstance(number, Symbolic) or (e.eager and e.env.device.type == "cpu"):
        return None
    entry = e.symbols.scalar(number, DTYPES[dtype]) if dtype in ("f32", "f64") and _is_like(op, dtype, 1) else None
    return entry and e.at_start(entry)


def _with_tensor(overload: Overload) -> Overload:
    return getattr(overload.overloadpacket, _overload_name(overload).replace("Scalar", "Tensor"))


def _keywords_of(call: KernelCall) -> dict[str, Any]:
    """The overloads for tensors take `alpha` by keyword only."""
    return call.kwargs | ({"alpha": call.args[2]} if len(call.args) == 3 else {})


def _is_spare(e: Emitter, op: AtenOp, operand: SSAValue) -> bool:
    return e.eager and tensor_of(operand) == tensor_of(op.results[0]) and e.owns(operand)


def _is_like(op: AtenOp, dtype: str, position: int) -> bool:
    """Whether the argument is the number in `x * 2`, with an `x` that has the result's dtype."""
    return position == 1 and len(op.operands) == 1 and tensor_of(op.operands[0]).dtype == dtype


def _as_tensor(number: Any, dtype: torch.dtype) -> torch.Tensor:
    """A CPU kernel would wrap and cast the number at each call, which costs more than a small op."""
    return torch.tensor(number, dtype=dtype, device="cpu")


def _overload_name(overload: Overload) -> str:
    return schema_of(overload).overload_name or "default"


@cache
def _out_variant(overload: Overload) -> tuple[Overload, str] | None:
    """The overload that writes to a given tensor, unless it is one of those that compute and then copy."""
    wanted = [(p.name, p.type) for p in parameters_of(overload)]
    for name in overload.overloadpacket.overloads():
        other = getattr(overload.overloadpacket, name)
        *inputs, out = parameters_of(other) or [None]
        fits = [(p.name, p.type) for p in inputs if p] == wanted and schema_of(other).is_mutable
        if out and fits and torch.Tag.generated not in other.tags:
            return other, out.name
    return None


def _contiguous(e: Emitter, argument: Any) -> Any:
    if isinstance(argument, list):
        return [_contiguous(e, item) for item in argument]
    return e.method("contiguous", e[argument]) if isinstance(argument, SSAValue) else argument


def _results(e: Emitter, op: AtenOp, overload: Overload, node: fx.Node) -> list[fx.Node]:
    """The IR leaves out the results that an `output_mask` turns off."""
    returns = schema_of(overload).returns
    if len(returns) == 1 and str(returns[0].type) == "Tensor":
        return [node]
    mask = op.arg("output_mask") if len(op.results) < len(returns) else None
    indices = [i for i, wanted in enumerate(mask) if wanted] if mask else range(len(op.results))
    return [e.method("__getitem__", node, index) for index in indices]


def _foreign(e: Emitter, op: CallOp, call: KernelCall) -> Lowered:
    """Nothing is known of this kernel: it may return views of its operands, or tensors that it keeps."""
    for result in op.results:
        e.borrow(result, *op.operands)
    args = _contiguous(e, call.args)
    if args and isinstance(call.args[0], SSAValue) and any(r.alias_info for r in schema_of(call.overload).returns):
        args[0] = e.method("clone", args[0])  # `as_strided` and its kind count from the start of the storage
    nodes = _results(e, op, call.overload, e.call(call.overload, *args, **call.kwargs))
    for node, result in zip(nodes, op.results, strict=True):
        if not stays_between_kernels(result, e.module):
            e.call(partial(_check_type, op, result.index), node, tensor_of(result).shape)
    return nodes


def _check_type(op: CallOp, index: int, tensor: torch.Tensor | None, shape: tuple[int, ...]) -> None:
    """Later kernels trust the types in the program, which the verifier cannot check for this op.

    Only the first result's dtype is compared, since that of an auxiliary result may differ between devices.
    """
    if tensor is None:
        return
    if tensor.shape != shape:
        raise error_at(op, f"{op.arg('target')} gave the shape {list(tensor.shape)}, not {list(shape)}")
    if index == 0 and tensor.dtype != (dtype := DTYPES[tensor_of(op.results[0]).dtype]):
        raise error_at(op, f"{op.arg('target')} gave the dtype {tensor.dtype}, not {dtype}")
