"""The methods that reach a tensor's memory without the dispatcher, and so unseen by the recorder.

A traced tensor overrides them. While a model is traced, those of any other tensor act on its traced alias.
"""

import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from shardir.frontend.tracing.recorder import Recorder, Traced
from shardir.frontend.tracing.tape import aten
from shardir.interop.private import tracing as internals
from shardir.interop.private.patching import replacing

_VALUES = ("__deepcopy__", "numpy", "tolist", "full_tensor", "to_local")
"""`__array__` goes through `numpy`."""
_ADDRESSES = ("__dlpack__", "const_data_ptr", "data_ptr", "untyped_storage")
"""`__cuda_array_interface__`, `storage` and pickling go through these."""
_NUMBERS = ("__bool__", "__complex__", "__float__", "__index__", "__int__")
"""`torch.tensor([a, b])` calls these with dispatch modes turned off."""


@contextmanager
def watching_raw_memory(recorder: Recorder) -> Generator[None]:
    """No public hook serves: a torch function mode is off during the backward pass, and slows every op."""
    ours = [cls for cls in torch.Tensor.__subclasses__() if cls.__module__.startswith("shardir.") and cls is not Traced]
    originals = {(cls, name): getattr(cls, name) for cls in (torch.Tensor, *ours) for name in _own_methods(cls)}
    with ExitStack() as stack:
        for (cls, name), original in originals.items():
            stack.enter_context(replacing(cls, name, _redirected(recorder, name, original)))
        yield


def is_in_an_array(tensor: torch.Tensor, objects: Iterable[object]) -> bool:
    """Whether `torch.from_numpy` or the like made this tensor of one of the arrays among `objects`."""
    if tensor.untyped_storage().resizable() or not tensor.is_cpu:
        return False
    memory = tensor.numpy()
    return any(type(item) is np.ndarray and np.may_share_memory(item, memory) for item in objects)


def _own_methods(cls: type) -> list[str]:
    own = dir(cls) if cls is torch.Tensor else vars(cls)
    return [name for name in (*_VALUES, *_ADDRESSES, *_NUMBERS) if name in own]


def _redirected(recorder: Recorder, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not internals.is_recording() or _is_called_by_shardir():
            return original(tensor, *args, **kwargs)
        if name in _NUMBERS:
            with internals.untraced():
                return original(recorder.contents([tensor])[0])
        if recorder.owns(tensor):
            return original(tensor, *args, **kwargs)
        with internals.untraced():
            alias = recorder.view(aten.alias.default, (tensor,), {})
        return getattr(alias, name)(*args, **kwargs)

    return method


def _is_called_by_shardir() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith("shardir.")
