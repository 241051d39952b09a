"""Divides a call's arguments into the operands and the attributes of an `AtenOp`."""

from typing import Any

import torch
from xdsl.ir import SSAValue

from shardir.dialects.aten.schema import attribute_for
from shardir.frontend.importer.core import dtype_name
from shardir.frontend.importer.rewrites import Args
from shardir.interop.private.op_schemas import OpOverload, schema_of
from shardir.support.errors import ShardirError

_PLACEMENT = frozenset(
    {"dtype", "layout", "device", "pin_memory", "memory_format", "generator", "non_blocking"}
)
"""Arguments of ATen ops that the result's type shows, or that the back end chooses."""


def operands_and_attributes(
    op: OpOverload, args: Args, shape_arg: str | None
) -> tuple[list[SSAValue], dict[str, Any]]:
    """Returns a call's tensors as operands, and its other arguments as attributes.

    The argument named `shape_arg` is left out, since the result's type has that shape.
    """
    operands: list[SSAValue] = []
    attributes: dict[str, Any] = {}
    is_aten = "." not in schema_of(op).name  # the names of other ops start with their library's
    for name, kind, default, required, *_ in schema_of(op).arguments:
        value = args[name]
        takes_tensors = "Tensor" in kind
        if isinstance(value, SSAValue):
            operands.append(value)
        elif takes_tensors and value is not None:
            # A list joins the operands, and an attribute says which of its items are present.
            operands += (item for item in value if item is not None)
            if name != "tensors" or not is_aten:
                attributes[attribute_for(name)] = [item is not None for item in value]
        elif name == shape_arg or (is_aten and _is_implied(name, value, default)):
            continue
        elif value is not None or required or default is not None or takes_tensors:
            attributes[attribute_for(name)] = _attribute_value(value)
    return operands, attributes


def _is_implied(name: str, value: object, default: object) -> bool:
    """Whether an argument of an ATen op needs no attribute."""
    return name in _PLACEMENT or (name == "alpha" and value == 1 and default == 1)


def _attribute_value(value: object) -> object:
    if isinstance(value, complex):
        raise ShardirError(
            f"the complex number {value} cannot be an op's argument here; make it a tensor"
        )
    if isinstance(value, torch.device | torch.layout | torch.memory_format):
        return None
    return dtype_name(value) if isinstance(value, torch.dtype) else value
