"""`lazy_init`: building or loading a model with no memory."""

import sys
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any

from shardir.frontend.tracing.lazy import recording_initializers
from shardir.interop.private.bitsandbytes_parameters import accept_wrappers
from shardir.interop.private.lazy_init import meeting_with_real_tensors


@contextmanager
def lazy_init() -> Generator[None]:
    """Tensors made in this block have shapes but no data, and `from_pretrained` reads no weights.

    A step starts from the weights that eager code on the CPU would have given under the same seed.
    Each rank reads only its slices of pretrained weights, and no rank ever holds more than one of
    the others whole. torch's generator is left in another state than eager construction leaves it.
    The block may also hold a trainer's constructor.
    """
    loads_lazily = _deferring_loads()
    accept_wrappers()
    with ExitStack() as stack:
        recorder = stack.enter_context(recording_initializers())
        if loads_lazily:
            stack.enter_context(loads_lazily(recorder))
        stack.enter_context(meeting_with_real_tensors())
        yield


def _deferring_loads() -> Any:
    """Returns what defers the loads of transformers, if the script has imported that."""
    if "transformers" not in sys.modules:
        return None
    from shardir.integrations.pretrained import deferring_loads

    return deferring_loads
