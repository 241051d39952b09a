"""Intercepting the tensor methods that reach memory without the dispatcher.

A dispatch mode never sees them. No public hook serves: a torch function mode is off during the
backward pass, and slows every op.
"""

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardir.interop.private.patching import replacing
from shardir.interop.private.tracing import is_recording, untraced

StandIn = Callable[[torch.Tensor], torch.Tensor]

_C: Any = torch._C
_VALUES = ("__deepcopy__", "numpy", "tolist", "full_tensor", "to_local")
"""`__array__` goes through `numpy`."""
_ADDRESSES = ("__dlpack__", "const_data_ptr", "data_ptr", "untyped_storage")
"""`__cuda_array_interface__`, `storage` and pickling go through these."""
_NUMBERS = ("__bool__", "__complex__", "__float__", "__index__", "__int__")
"""These use the dispatcher, but `torch.tensor([a, b])` calls them with dispatch modes off."""


@contextmanager
def redirecting_raw_access(
    subclasses: Sequence[type], alias_of: StandIn, data_of: StandIn
) -> Generator[None]:
    """Patches those methods for the block. The patches act only while ops are recorded.

    A method then acts on `alias_of(tensor)`, and a number comes from `data_of(tensor)`. That holds
    for ordinary tensors, and for the `subclasses`, which have such methods of their own.
    """
    names = (*_VALUES, *_ADDRESSES, *_NUMBERS)
    methods = [(torch.Tensor, name) for name in names if hasattr(torch.Tensor, name)]
    methods += [(cls, name) for cls in subclasses for name in names if name in vars(cls)]
    with ExitStack() as stack:
        for cls, name in methods:
            original = getattr(cls, name)
            if name in _NUMBERS:
                method = _conversion(original, data_of)
            else:
                method = _access(original, name, alias_of)
            stack.enter_context(replacing(cls, name, method))
        yield


def _access(original: Callable[..., Any], name: str, alias_of: StandIn) -> Callable[..., Any]:
    def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("shardir.")
        if is_ours or not is_recording():
            return original(tensor, *args, **kwargs)
        with untraced():
            alias = alias_of(tensor)
        if alias is tensor:
            return original(tensor, *args, **kwargs)
        return getattr(alias, name)(*args, **kwargs)

    return method


def _conversion(original: Callable[..., Any], data_of: StandIn) -> Callable[..., Any]:
    def method(tensor: torch.Tensor) -> Any:
        are_modes_off = _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python)
        if not are_modes_off or not is_recording():
            return original(tensor)
        with untraced():
            return original(data_of(tensor))

    return method
