"""Taking apart the objects among a call's arguments, so that their tensors and numbers are inputs.

A KV cache, for one, becomes a dict of its class's name and its attributes.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import torch

from shardir.interop import trees
from shardir.support.errors import ShardirError

_KIND = "shardir.kind"
"""The key under which a dict says what it stands for."""
_PLAIN = (torch.Tensor, type(None), bool, int, float, str)
_CONSTANT = (type, torch.dtype, torch.device, enum.Enum, FunctionType)

_constants: dict[str, Any] = {}
"""The classes and other constants that arguments have held, by names that all ranks share."""


def taken_apart(value: Any, objects: list[Any]) -> Any:
    """Returns `value` with a dict in the place of each object, or raises if one cannot be.

    The objects are added to `objects`, in the order in which `put_together` makes their stand-ins.
    """
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, _CONSTANT):
        return {_KIND: "constant", "name": _name_of(value)}
    if type(value) in (list, tuple):
        return type(value)(taken_apart(item, objects) for item in value)
    if type(value) is dict:
        return {key: taken_apart(item, objects) for key, item in value.items()}
    if isinstance(value, Mapping | tuple) or trees.is_dataclass_instance(value):
        return value  # a batch may hold these as they are
    if not _is_only_attributes(value) or any(value is other for other in objects):
        raise ShardirError(
            f"an argument holds a {type(value).__name__}, which a program cannot take"
        )
    objects.append(value)
    return {
        _KIND: "object",
        "name": _name_of(type(value)),
        "attributes": taken_apart(vars(value), objects),
    }


def put_together(value: Any, objects: list[Any]) -> Any:
    """Undoes `taken_apart`, with new objects, which are added to `objects`."""
    if type(value) in (list, tuple):
        return type(value)(put_together(item, objects) for item in value)
    if type(value) is not dict:
        return value
    if _KIND not in value:
        return {key: put_together(item, objects) for key, item in value.items()}
    if value[_KIND] == "constant":
        return _constants[value["name"]]
    made = object.__new__(_constants[value["name"]])
    objects.append(made)
    vars(made).update(put_together(value["attributes"], objects))
    return made


def update(objects: Sequence[Any], attributes: Sequence[Mapping[str, Any]]) -> None:
    """Gives the caller's objects the attributes that the call has left their stand-ins with."""
    for target, own in zip(objects, attributes, strict=True):
        vars(target).clear()
        vars(target).update(own)


def _is_only_attributes(value: object) -> bool:
    """Returns whether an object's class and `__dict__` are enough to build it again."""
    kind = type(value)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_python = kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not has_slots
    return is_python and not isinstance(value, torch.nn.Module)


def _name_of(constant: Any) -> str:
    """Returns the key of a constant in `_constants`, and adds it there if it is new."""
    is_gpu = isinstance(constant, torch.device) and constant.type == "cuda"
    if is_gpu and constant.index == torch.cuda.current_device():
        name = "the rank's own GPU"
    elif qualname := getattr(constant, "__qualname__", None):
        name = f"{constant.__module__}.{qualname}"
    else:
        name = repr(constant)
    while _constants.setdefault(name, constant) != constant:
        name += "'"
    return name
