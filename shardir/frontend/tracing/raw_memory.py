"""Tensors whose memory the model reaches past the recorder, as with `numpy()` or `data_ptr()`."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import numpy as np
import torch

from shardir.frontend.tracing.recorder import Recorder, Traced
from shardir.frontend.tracing.tape import aten
from shardir.interop.private.raw_access import redirecting_raw_access


def watching_raw_memory(recorder: Recorder) -> AbstractContextManager[None]:
    """Returns a context in which a tensor from outside answers as a traced one does.

    Reads of its values are noted, and it has no address.
    """

    def alias_of(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if recorder.owns(tensor) else recorder.view(aten.alias.default, (tensor,), {})

    ours = _own_subclasses(torch.Tensor)
    return redirecting_raw_access(ours, alias_of, lambda tensor: recorder.contents([tensor])[0])


def _own_subclasses(base: type) -> list[type]:
    """Returns shardir's classes of tensors that stand for data elsewhere, such as the live one."""
    subclasses = base.__subclasses__()
    direct = [cls for cls in subclasses if cls.__module__.startswith("shardir.")]
    return [each for cls in direct if cls is not Traced for each in (cls, *_own_subclasses(cls))]


def is_in_an_array(tensor: torch.Tensor, objects: Iterable[object]) -> bool:
    """Returns whether a tensor shares memory with an array among `objects`, as by `from_numpy`."""
    if tensor.untyped_storage().resizable() or not tensor.is_cpu:
        return False
    memory = tensor.numpy()
    return any(type(item) is np.ndarray and np.may_share_memory(item, memory) for item in objects)
