"""`lazy_init`: building or loading a model with no memory."""

import functools
import sys
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist

from shardir.frontend.tracing.lazy import recording_initializers
from shardir.interop.private import tracing as internals
from shardir.interop.private.patching import replacing

_MEETINGS = (
    "barrier",
    "all_gather_object",
    "broadcast_object_list",
    "gather_object",
    "scatter_object_list",
)
"""The collectives that make tensors of their own, which need data. A trainer's constructor calls some."""


@contextmanager
def lazy_init() -> Generator[None]:
    """Tensors made in this block have shapes but no data, and `from_pretrained` reads no weights.

    A step starts from the weights that eager code on the CPU would have given under the same seed. Each rank reads
    only its slices of pretrained weights, and no rank ever holds more than one of the others whole. torch's generator
    is left in another state than eager construction leaves it. The block may also hold a trainer's constructor.
    """
    loads_lazily = _deferring_loads()
    with ExitStack() as stack:
        recorder = stack.enter_context(recording_initializers())
        if loads_lazily:
            stack.enter_context(loads_lazily(recorder))
        for name in _MEETINGS if dist.is_available() else ():
            stack.enter_context(replacing(dist, name, _untraced(getattr(dist, name))))
        yield


def _deferring_loads() -> Any:
    """Returns what defers the loads of transformers, if the script has imported that."""
    if "transformers" not in sys.modules:
        return None
    from shardir.integrations.pretrained import deferring_loads

    return deferring_loads


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with internals.untraced():
            return function(*args, **kwargs)

    return call
