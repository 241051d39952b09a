"""From an `aten` op to the kernel that it names and the arguments of its schema."""

import re
from functools import cache
from typing import Any, NamedTuple

import torch
from xdsl.ir import SSAValue

from shardir.dialects.aten.op import AtenOp, CallOp, attribute_for
from shardir.dialects.dist.origin import error_at
from shardir.dialects.dist.types import tensor_of
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.kernels import Overload, has_kernel, schema_of

_TARGET = re.compile(r"([A-Za-z_]\w*)\.(\w+)\.(\w+)", re.ASCII)
_CLOSED_NAMESPACES = re.compile(
    r"_?(c10d.*|dtensor|fsdp|symm_mem|streams|profiler|debug.*|export|higher_order|inductor.*|prim|prims|rngprims"
    r"|static_runtime|onnx.*|flex_lib|triton|test|native|mkl.*|onednn|quantized|sparse)"
)
"""Torch's own machinery, whose ops communicate, read files or run code. Users' libraries have other names."""
_CLOSED_OPS = re.compile(r"from_file|_reshape_alias(_copy)?|set|_?resize(_as|_output)?|_unsafe_masked_index.*")
"""ATen ops that read files or memory outside their operands."""

_TENSORS = ("Tensor", "Optional[Tensor]")
_TENSOR_LISTS = ("List[Tensor]", "List[Optional[Tensor]]")
_PLACEMENT = ("Layout", "MemoryFormat", "Generator")


class Parameter(NamedTuple):
    name: str
    type: str
    keyword: bool
    required: bool
    default: Any


class KernelCall(NamedTuple):
    """Tensors stand in the arguments as the op's operands."""

    overload: Overload
    args: list[Any]
    kwargs: dict[str, Any]


def call_of(op: AtenOp, device: torch.device) -> KernelCall:
    attributes = op.args
    if (shape_arg := op.definition.shape_arg) is not None:
        attributes[shape_arg] = tensor_of(op.results[0]).shape
    overloads = _overloads(op)
    calls = [call for overload in overloads if (call := _bind(overload, op, attributes, device))]
    if not calls:
        raise error_at(op, f"{op.name}: the operands and attributes do not fit {schema_of(overloads[0])}")
    return max(calls, key=lambda call: _fit(call.overload, attributes))


def _fit(overload: Overload, attributes: dict[str, Any]) -> tuple[int, int]:
    """The best overload takes the most attributes, and the fewest of them in the place of a tensor."""
    taken = [parameter for parameter in parameters_of(overload) if attributes.get(parameter.name) is not None]
    return len(taken), -sum(parameter.type in _TENSORS for parameter in taken)


@cache
def parameters_of(overload: Overload) -> tuple[Parameter, ...]:
    return tuple(
        Parameter(a.name, str(a.real_type), a.kwarg_only, not a.has_default_value(), a.default_value)
        for a in schema_of(overload).arguments
    )


@cache
def find(namespace: str, name: str, overload: str) -> Overload | None:
    """A registered kernel, by name."""
    library = getattr(torch.ops, namespace, None)
    found = getattr(getattr(library, name, None), overload, None) if type(library) is type(torch.ops.aten) else None
    return found if isinstance(found, Overload) and has_kernel(found) else None


def _overloads(op: AtenOp) -> list[Overload]:
    if isinstance(op, CallOp):
        return [_target(op)]
    found = [find("aten", op.name.removeprefix("aten."), overload) for overload in op.definition.overloads]
    if not any(found):
        raise error_at(op, f"torch {torch.__version__} has no {op.name}")
    return [overload for overload in found if overload]


def _target(op: CallOp) -> Overload:
    """A program is data, so it may name nothing but functions from tensors to tensors."""
    target = op.arg("target")
    if not (match := _TARGET.fullmatch(target)):
        raise error_at(op, f"the target {target!r} is not an op; write it as in 'aten.cumsum.default'")
    namespace, name, _ = match.groups()
    if _CLOSED_NAMESPACES.fullmatch(namespace) or (namespace == "aten" and _CLOSED_OPS.fullmatch(name)):
        raise error_at(op, f"a program may not call {target}: only functions from tensors to tensors are allowed")
    if (overload := find(*match.groups())) is None:
        raise error_at(op, f"unknown op {target}; if it is a custom op, import the library that defines it first")
    schema = schema_of(overload)
    returned = {str(result.type) for result in schema.returns}
    if schema.is_mutable or not returned or not returned <= {*_TENSORS, *_TENSOR_LISTS}:
        raise error_at(op, f"a program may not call {target}: it must return tensors and change no argument")
    return overload


def _bind(overload: Overload, op: AtenOp, attributes: dict[str, Any], device: torch.device) -> KernelCall | None:
    operands, call = list(op.operands), KernelCall(overload, [], {})
    for parameter in parameters_of(overload):
        try:
            value = _value(parameter, op, attributes, operands, device)
        except LookupError:
            return None
        if not parameter.keyword:
            call.args.append(value)
        elif parameter.required or value != parameter.default:
            call.kwargs[parameter.name] = value
    return None if operands else call


def _value(
    parameter: Parameter, op: AtenOp, attributes: dict[str, Any], operands: list[SSAValue], device: torch.device
) -> Any:
    """Takes tensors from the front of `operands`. Raises a `LookupError` if the op does not fit the schema."""
    name, kind = attribute_for(parameter.name), parameter.type.removeprefix("Optional[")
    if parameter.type in _TENSOR_LISTS:
        return [operands.pop(0) if present else None for present in attributes.get(name, [True] * len(operands))]
    if parameter.type in _TENSORS and name not in attributes:
        return operands.pop(0) if operands or parameter.type == "Tensor" else None
    if kind.startswith("ScalarType"):
        return _dtype(parameter, op, attributes)
    if kind.startswith("Device"):
        return device
    if kind.startswith(_PLACEMENT) or name not in attributes:
        if parameter.required and kind == parameter.type:
            raise LookupError(name)
        return None if parameter.required else parameter.default
    value = attributes[name]
    if value is None and kind == parameter.type:
        raise LookupError(name)
    if kind.startswith("List["):
        return list(value) if isinstance(value, tuple) else value if value is None else [value]
    if isinstance(value, tuple):
        raise LookupError(name)
    return value


def _dtype(parameter: Parameter, op: AtenOp, attributes: dict[str, Any]) -> torch.dtype | None:
    given = attributes.get(attribute_for(parameter.name))
    if given is not None and str(given) in DTYPES:
        return DTYPES[str(given)]
    result = tensor_of(op.results[0]).dtype
    source = tensor_of(op.operands[0]).dtype if op.operands else ""
    # An integer sum would widen by itself. The norm of complex numbers is real, but takes their dtype.
    is_implied = (source == result and result[0] not in "iu") or source.startswith("complex")
    if parameter.required or (parameter.name == "dtype" and not is_implied):
        return DTYPES[result]
    return parameter.default
