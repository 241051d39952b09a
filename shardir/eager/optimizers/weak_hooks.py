"""Watching every optimizer's steps on behalf of one distributed model."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


def hook_while_alive(register: Callable[[Any], RemovableHandle], method: Any) -> None:
    """Registers a method as a global hook, for as long as something else keeps its object alive."""
    reference = weakref.WeakMethod(method)
    handle = register(lambda *args: (alive := reference()) and alive(*args))
    weakref.finalize(method.__self__, handle.remove)
