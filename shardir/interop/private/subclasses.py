"""Tensor subclasses that have no data of their own."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch.utils import _foreach_utils

from shardir.interop.private.tensor_meta import Meta
from shardir.interop.private.tracing import forbid_raw_access, holds_tensors, untraced

T = TypeVar("T", bound=torch.Tensor)
_torch: Any = torch
_library = torch.library.Library("aten", "IMPL")


def wrapper(cls: type[T], meta: Meta, device: torch.device) -> T:
    """Returns a tensor with no data.

    A C++ kernel that asks for its address raises, where it would get a null pointer.
    """
    make = _torch.Tensor._make_wrapper_subclass
    tensor = make(
        cls,
        meta.shape,
        strides=meta.stride,
        storage_offset=meta.offset,
        dtype=meta.dtype,
        device=device,
    )
    forbid_raw_access(tensor)
    return tensor


def has_memory(tensor: torch.Tensor) -> bool:
    """Returns whether it is a dense tensor with data of its own, and so no wrapper."""
    kind: Any = type(tensor)
    is_wrapper = kind.__torch_dispatch__ is not _torch._C._disabled_torch_dispatch_impl
    if is_wrapper or torch.nn.parameter.is_lazy(tensor):
        return False
    if _torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return False
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.layout == torch.strided


@cache
def deriving_from(wrapper_class: type[T], cls: type[torch.Tensor]) -> type[T]:
    """Returns the class for a wrapper that stands for a tensor of class `cls`.

    If that is a user's subclass, the wrapper keeps its methods.
    """
    if (own := users_class(cls)) is None:
        return wrapper_class
    if own is not cls:
        return deriving_from(wrapper_class, own)
    namespace = {"_users_class": cls, "__module__": wrapper_class.__module__}
    derived = type(cls.__name__, (wrapper_class, cls), namespace)
    if wrapper_class in vars(_foreach_utils)["_foreach_supported_types"]:
        allow_foreach(derived)
    return cast(type[T], derived)


def users_class(cls: type[torch.Tensor]) -> type[torch.Tensor] | None:
    """Returns the user's subclass that `cls` is or stands for, if there is one."""
    if cls in (torch.Tensor, torch.nn.Parameter) or cls.__module__.startswith("shardir."):
        return getattr(cls, "_users_class", None)
    return cls


def changes_ops(cls: type[torch.Tensor]) -> bool:
    """Returns whether a subclass has its own `__torch_function__`, which no wrapper could run."""
    return any(
        "__torch_function__" in vars(base) and users_class(base) is base for base in cls.__mro__
    )


def is_from(item: object, library: str, name: str) -> bool:
    """Returns whether an object is, or stands for, one of an optional library's class `name`."""
    return any(
        base.__name__ == name and base.__module__.startswith(f"{library}.")
        for base in type(item).__mro__
    )


def is_ours(tensor: object) -> bool:
    """Returns whether this is one of shardir's wrappers: a traced, lazy or live tensor."""
    return isinstance(tensor, torch.Tensor) and type(tensor).__module__.startswith("shardir.")


def inner_names(tensor: Any) -> list[str]:
    """Returns the attributes in which a wrapper holds its tensors. Any other tensor has none."""
    return tensor.__tensor_flatten__()[0] if holds_tensors(type(tensor)) else []


def plain_tensors_in(tensor: Any) -> list[Any]:
    """Returns the plain tensors within a wrapper, or else a list of the tensor itself."""
    inner = (getattr(tensor, name) for name in inner_names(tensor))
    return [plain for each in inner for plain in plain_tensors_in(each)] or [tensor]


def rewrapped(wrapper: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Returns a wrapper like this one, around `convert` of each plain tensor within it."""
    if not holds_tensors(type(wrapper)):
        return convert(wrapper)
    names, context = wrapper.__tensor_flatten__()
    inner = {name: rewrapped(getattr(wrapper, name), convert) for name in names}
    return wrapper.__tensor_unflatten__(inner, context, wrapper.shape, wrapper.stride())


def as_instance_of(cls: type[T], tensor: torch.Tensor, requires_grad: bool) -> T:
    """Returns a leaf of a subclass with the data of an ordinary tensor.

    The subclass's constructor does not run.
    """
    return _torch.Tensor._make_subclass(cls, tensor, requires_grad)


def supply_assigned_data(cls: type[T], data_of: Callable[[T], torch.Tensor]) -> None:
    """Makes `ordinary.data = wrapper` take `data_of(wrapper)`.

    It would otherwise take a null pointer, and crash at its next use. No public hook serves, since
    the assignment passes none of the wrapper's. It does ask the dispatcher whether the two tensors
    are compatible, so that op gets a kernel, for a key that is set only for Python subclasses and
    modes.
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
    """Lets torch's optimizers and `clip_grad_norm_` hand whole lists of such tensors to one op.

    Torch has no public way to register a class. DTensor adds itself to the same two lists.
    """
    for module in (_foreach_utils, sys.modules["torch.optim.optimizer"]):
        vars(module)["_foreach_supported_types"].append(cls)


def version(tensor: torch.Tensor) -> int:
    """Returns the counter that goes up with each write in place."""
    return tensor._version
