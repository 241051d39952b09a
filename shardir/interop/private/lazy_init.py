"""The patch of `torch.distributed` that `lazy_init` needs."""

import functools
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

from shardir.interop.private.patching import replacing
from shardir.interop.private.tracing import untraced

_MEETINGS = (
    "barrier",
    "all_gather_object",
    "broadcast_object_list",
    "gather_object",
    "scatter_object_list",
)


@contextmanager
def meeting_with_real_tensors() -> Generator[None]:
    """In this block, the collectives that make tensors of their own run unrecorded.

    Those tensors need data, and a trainer's constructor calls some of these collectives. No public
    hook serves: by the time a dispatch mode sees the collective, its tensors have been made.
    """
    with ExitStack() as stack:
        for name in _MEETINGS if dist.is_available() else ():
            stack.enter_context(replacing(dist, name, _unrecorded(getattr(dist, name))))
        yield


def _unrecorded(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with untraced():
            return function(*args, **kwargs)

    return call
