"""Inferring the shapes of an op's results, by running it on torch's fake tensors."""

from collections.abc import Generator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import fake_tensor

from shardir.interop.private.tensor_meta import Meta
from shardir.interop.private.tracing import untraced
from shardir.support.caches import clear_with_shape_caches, shape_cache

VALUE_DEPENDENT = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
"""What an op on fake tensors raises if its result, or the result's shape, depends on values."""
UNSUPPORTED = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)
"""What an op raises if it cannot run on fake tensors."""
python_dispatcher = enable_python_dispatcher
"""In this block, ops take their Python implementations. Some in C++ cannot take symbolic sizes."""


def check(condition: bool, message: str) -> None:
    """Raises a `RuntimeError` unless a condition on sizes holds, as torch's shape functions do."""
    torch._check(condition, lambda: message)  # pyright: ignore[reportPrivateImportUsage]


@contextmanager
def faking(*, symbolic: bool = False) -> Generator[None]:
    """In this block, ops on `fake` tensors only infer shapes.

    One that fails raises, so the traceback that torch would log as well is turned off.
    """
    was_disabled = fake_tensor.log.disabled
    fake_tensor.log.disabled = True
    try:
        with untraced(), _fake_mode(symbolic), _with_symbols() if symbolic else nullcontext():
            yield
    finally:
        fake_tensor.log.disabled = was_disabled


@contextmanager
def _with_symbols() -> Generator[None]:
    """Sets torch up for shapes with symbols.

    NNPACK is off, since a convolution would choose it from a batch size of 16 on, and so add a
    guard that changes nothing.
    """
    with python_dispatcher(), torch.backends.nnpack.flags(enabled=False):
        yield


@cache
def _fake_mode(symbolic: bool) -> fake_tensor.FakeTensorMode:
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=True)
    mode.cache_enabled = mode.cache_enabled and not symbolic  # its keys hold SymPy expressions
    clear_with_shape_caches(mode.cache_clear)
    return mode


@shape_cache
def fake(meta: Meta) -> torch.Tensor:
    """Returns a fake CPU tensor for a static `meta`. All callers share it."""
    return new_fake(meta, symbolic=False)


def new_fake(meta: Meta, *, symbolic: bool, device: str = "cpu") -> torch.Tensor:
    """Returns a fake tensor of the caller's own.

    One with symbols remembers decisions, such as whether it is contiguous, so no two traces may
    share it.
    """
    with untraced():
        return fake_tensor.FakeTensor(
            _fake_mode(symbolic), meta.zeros("meta"), torch.device(device)
        )
