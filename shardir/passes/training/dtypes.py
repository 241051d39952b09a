"""Changing a value's dtype while it keeps its shape and its layout."""

from xdsl.ir import SSAValue

from shardir.dialects.builder import Builder
from shardir.dialects.dist.types import set_type, tensor_of, tensor_type

LOW_PRECISION = ("bf16", "f16")
"""The dtypes of the parameters that get a master weight."""


def cast_to(builder: Builder, value: SSAValue, dtype: str) -> SSAValue:
    """Returns `value` in `dtype`, and inserts a cast if that takes one."""
    tensor = tensor_of(value)
    if tensor.dtype == dtype:
        return value
    return builder.op("to", [value], [tensor_type(tensor.shape, dtype, tensor.layout)])[0]


def set_dtype(value: SSAValue, dtype: str) -> None:
    """Retypes `value` in place, once the operands of its op have changed their dtype."""
    tensor = tensor_of(value)
    set_type(value, tensor_type(tensor.shape, dtype, tensor.layout))
