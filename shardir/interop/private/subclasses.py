"""Tensor subclasses that have no data of their own, and turning a user's tensor into one."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils import _foreach_utils

from shardir.interop.private.tracing import Meta, untraced

T = TypeVar("T", bound=torch.Tensor)
_torch: Any = torch
_library = torch.library.Library("aten", "IMPL")


def wrapper(cls: type[T], meta: Meta, device: torch.device) -> T:
    make = _torch.Tensor._make_wrapper_subclass
    return make(cls, meta.shape, strides=meta.stride, storage_offset=meta.offset, dtype=meta.dtype, device=device)


def become(tensor: Any, other: Any) -> None:
    """Gives `tensor` the class and the contents of `other`. It keeps its attributes, its hooks and its kind.

    `torch.utils.swap_tensors` refuses a tensor that a weak reference or an old autograd graph points to.
    """
    is_parameter, hooks = isinstance(tensor, torch.nn.Parameter), tensor._backward_hooks
    other.requires_grad_(tensor.requires_grad and tensor.is_leaf)
    _torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = type(other), type(tensor)
    if is_parameter:
        tensor._is_param = True
    if hooks is not None:
        tensor._backward_hooks = hooks  # the setter tells autograd


def supply_assigned_data(cls: type[T], data_of: Callable[[T], torch.Tensor]) -> None:
    """Makes `ordinary.data = wrapper` take `data_of(wrapper)`. It would take a null pointer, and crash at its next use.

    The assignment passes no hook of the wrapper's. It does ask the dispatcher whether the two tensors are compatible,
    and the key that is used here is set only for Python subclasses and modes.
    """
    op = _torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(target: torch.Tensor, source: torch.Tensor) -> bool:
        if isinstance(source, cls) and not isinstance(target, cls):
            with untraced(), torch.no_grad():
                data = data_of(source)
                with _torch._C._DisableTorchDispatch():
                    _torch._functionalize_unsafe_set(source, data)
        return op.decompose(target, source)

    _library.impl(op, is_compatible, "PythonTLSSnapshot")


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Lets torch's optimizers and `clip_grad_norm_` hand whole lists of such tensors to one op."""
    for module in (_foreach_utils, sys.modules["torch.optim.optimizer"]):
        vars(module)["_foreach_supported_types"].append(cls)


def version(tensor: torch.Tensor) -> int:
    """Goes up with each write in place."""
    return tensor._version
