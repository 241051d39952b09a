"""Finds the kernel that an `aten` op names, and puts the op's arguments in its schema's order."""

import re
from functools import cache
from typing import Any, NamedTuple

import torch

from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.dialects.aten.promotion import complex_of, is_integral
from shardir.dialects.aten.schema import Parameter, Schema
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import tensor_of
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.adapters import adapter_named, original_name
from shardir.interop.private.kernels import Overload, has_kernel, schema_of
from shardir.support.errors import ShardirError

_TARGET = re.compile(r"([A-Za-z_]\w*)\.(\w+)\.(\w+)", re.ASCII)
_CLOSED_NAMESPACES = re.compile(
    r"_?(c10d.*|dtensor|fsdp|symm_mem|streams|profiler|debug.*|export|higher_order|inductor.*"
    r"|prim|prims|rngprims|static_runtime|onnx.*|flex_lib|triton|test|native|mkl.*|onednn"
    r"|quantized|sparse)"
)
"""Torch's own machinery, whose ops communicate, read files or run code. No program may call it."""
_CLOSED_OPS = re.compile(
    r"from_file|_reshape_alias(_copy)?|set|_?resize(_as|_output)?|_unsafe_masked_index.*"
)
"""ATen ops that read files or memory outside their operands."""

_RETURNABLE = {"Tensor", "Optional[Tensor]", "List[Tensor]", "List[Optional[Tensor]]"}


class KernelParameter(NamedTuple):
    """A parameter as the installed torch declares it."""

    name: str
    type: str
    keyword: bool
    required: bool
    default: Any


class KernelCall(NamedTuple):
    """A kernel and its arguments, in which the op's operands stand for the tensors."""

    overload: Overload
    args: list[Any]
    kwargs: dict[str, Any]


def kernel_call_of(op: AtenOp, device: torch.device) -> KernelCall:
    """Returns the kernel that the op's operands and attributes fit best, with its arguments."""
    overloads = {schema_in_ir(overload): overload for overload in _overloads(op)}
    try:
        binding = op.bound_to(list(overloads))
    except ShardirError as error:
        raise error_at(op, f"{op.name}: {error.message}") from None
    call = KernelCall(overloads[binding.schema], [], {})
    for declared, parameter in zip(
        binding.schema.parameters, parameters_of(call.overload), strict=True
    ):
        value = _argument(op, parameter, declared.kind, binding.arguments, device)
        if not parameter.keyword:
            call.args.append(value)
        elif parameter.required or value != parameter.default:
            call.kwargs[parameter.name] = value
    return call


@cache
def parameters_of(overload: Overload) -> tuple[KernelParameter, ...]:
    return tuple(
        KernelParameter(
            a.name, str(a.real_type), a.kwarg_only, not a.has_default_value(), a.default_value
        )
        for a in schema_of(overload).arguments
    )


@cache
def schema_in_ir(overload: Overload) -> Schema:
    """Returns a kernel's schema in the form that the verifier reads."""
    parameters = tuple(
        Parameter(each.name, each.type, not each.required) for each in parameters_of(overload)
    )
    returns = schema_of(overload).returns
    returns_list = any(str(result.type).startswith("List") for result in returns)
    return Schema(
        str(overload).removeprefix("aten."), parameters, None if returns_list else len(returns)
    )


def find(namespace: str, name: str, overload: str) -> Overload | None:
    """Returns the kernel `torch.ops.<namespace>.<name>.<overload>`, or None if there is none.

    A custom op is looked up each time. If it has been defined again, calling the old one crashes.
    """
    return (_find_once if namespace == "aten" else _find)(namespace, name, overload)


def _find(namespace: str, name: str, overload: str) -> Overload | None:
    library = getattr(torch.ops, namespace, None)
    if type(library) is not type(torch.ops.aten):  # `torch.ops` has other attributes too
        return None
    found = getattr(getattr(library, name, None), overload, None)
    return found if isinstance(found, Overload) and has_kernel(found) else None


_find_once = cache(_find)


def _overloads(op: AtenOp) -> list[Overload]:
    """Returns the kernels that the op may stand for."""
    if isinstance(op, CallOp):
        return [_target(op)]
    name = op.name.removeprefix("aten.")
    found = [find("aten", name, overload) for overload in op.definition.overloads]
    if not any(found):
        raise error_at(op, f"torch {torch.__version__} has no {op.name}")
    return [overload for overload in found if overload]


def _target(op: CallOp) -> Overload:
    """Returns the kernel that an `aten.call` names.

    A program is data, which may come from anywhere. So it may name nothing but functions from
    tensors to tensors.
    """
    target = op.arg("target")
    if not (match := _TARGET.fullmatch(target)):
        advice = "write it as in 'aten.cumsum.default'"
        raise error_at(op, f"the target {target!r} is not an op; {advice}")
    refusal = f"a program may not call {target}"
    if _is_closed(target):
        raise error_at(op, f"{refusal}: only functions from tensors to tensors are allowed")
    if (overload := adapter_named(target) or find(*match.groups())) is None:
        advice = "if it is a custom op, import the library that defines it first"
        raise error_at(op, f"unknown op {target}; {advice}")
    schema = schema_of(overload)
    returned = {str(result.type) for result in schema.returns}
    if schema.is_mutable or not returned or not returned <= _RETURNABLE:
        raise error_at(op, f"{refusal}: it must return tensors and change no argument")
    return overload


def _is_closed(target: str) -> bool:
    namespace, name, _ = original_name(target).split(".")
    if namespace == "aten":
        return _CLOSED_OPS.fullmatch(name) is not None
    return _CLOSED_NAMESPACES.fullmatch(namespace) is not None


def _argument(
    op: AtenOp, parameter: KernelParameter, kind: str, given: dict[str, Any], device: torch.device
) -> Any:
    """Returns what to pass for one parameter. `given` has what the op spells out, by name."""
    if kind == "ScalarType":
        return _dtype(op, parameter, given.get(parameter.name))
    if kind == "Device":
        return device
    value = given.get(parameter.name, None if parameter.required else parameter.default)
    if value is None:
        return None if kind not in ("Layout", "MemoryFormat") else parameter.default
    if kind.startswith("List["):
        return list(value) if isinstance(value, tuple | list) else [value]
    return value


def _dtype(op: AtenOp, parameter: KernelParameter, given: object) -> torch.dtype | None:
    """Returns the argument that makes the kernel give the dtype of the op's first result."""
    if given is not None:
        return DTYPES[str(given)]
    result = tensor_of(op.results[0]).dtype
    source = tensor_of(op.operands[0]).dtype if op.operands else ""
    if source.startswith("complex") and op.name == "aten.linalg_vector_norm":
        result = complex_of(result)  # its result is real, but it takes a complex dtype
    is_implied = source == result and not is_integral(result)  # a sum of integers would widen
    if parameter.required or (parameter.name == "dtype" and not is_implied):
        return DTYPES[result]
    return parameter.default
