"""Torch's own functions that check a tensor's values and raise."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from shardir.interop.private.patching import wrapping

_aten: Any = torch.ops.aten

ASYNC_ASSERTIONS = (_aten._assert_async.default, _aten._assert_async.msg)
"""The ops of `torch._assert_async`. They take a condition, and perhaps a message."""
LINALG_CHECK = _aten._linalg_check_errors.default
"""Raises unless a factorization's codes are all zero. It also takes the name of the function."""


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Has the device stop with `message` unless `condition` holds. The host does not wait."""
    _aten._assert_async.msg(condition, message)


def replacing_tensor_checks(replacement: Callable[..., None]) -> AbstractContextManager[None]:
    """Sends `torch._check_tensor_all` and its kin to `replacement`.

    That takes the original function, the type of the error, the condition, and a function that
    gives the message. No public hook serves: the original reads the condition with `item()`, before
    anything could tell that it only raises.
    """
    return wrapping("torch", "_check_tensor_all_with", partial(partial, replacement))
