"""torchao's quantized moments as plain data, which is all that a checkpoint may hold."""

from importlib import import_module
from typing import Any

import torch

from shardir.frontend.importer.core import dtype_name
from shardir.interop.dtypes import DTYPES
from shardir.interop.private.subclasses import inner_names

_CLASS = "__torchao_moment__"
_MODULES = {
    "OptimState8bit": "torchao.optim.subclass_8bit",
    "OptimState4bit": "torchao.optim.subclass_4bit",
    "OptimStateFp8": "torchao.optim.subclass_fp8",
}
"""The only classes that a load makes, since a name in a file must lead to no other code."""


def taken_apart(item: Any) -> Any:
    """Returns an optimizer's `state_dict()`, with each quantized moment as a dict of its parts."""
    if type(item) is dict:
        return {key: taken_apart(value) for key, value in item.items()}
    if type(item).__name__ not in _MODULES or not inner_names(item):
        return item
    names, (*context, dtype) = item.__tensor_flatten__()
    context = [tuple(each) if isinstance(each, torch.Size) else each for each in context]
    parts = {name: getattr(item, name) for name in names}
    return parts | {_CLASS: (type(item).__name__, context, dtype_name(dtype))}


def put_together(item: Any) -> Any:
    """Undoes `taken_apart`."""
    if type(item) is not dict:
        return item
    if _CLASS not in item:
        return {key: put_together(value) for key, value in item.items()}
    name, context, dtype = item[_CLASS]
    cls = getattr(import_module(_MODULES[name]), name)
    return cls.__tensor_unflatten__(item, [*context, DTYPES[dtype]])
