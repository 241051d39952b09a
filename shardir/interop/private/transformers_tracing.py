"""Telling transformers which tensors have no values while a model is traced."""

import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import Any

_MODULE = "transformers.utils.import_utils"


@contextmanager
def reporting_as_fake(has_no_values: Callable[[Any], bool]) -> Generator[None]:
    """Makes transformers' own `is_tracing(x)` true for the tensors that `has_no_values` picks.

    transformers asks that before each shortcut that reads values, such as dropping a mask of ones, and its general path
    gives the same result. Nothing is known of other callers, so they get eager PyTorch's answer. For the same reason
    `torch.compiler.is_compiling()` stays false.
    """
    if (module := sys.modules.get(_MODULE)) is None:
        yield
        return
    original = module.is_fake_tensor

    def is_fake_tensor(x: Any) -> bool:
        return original(x) or (_caller_package() == "transformers" and has_no_values(x))

    vars(module)["is_fake_tensor"] = is_fake_tensor
    try:
        yield
    finally:
        vars(module)["is_fake_tensor"] = original


def _caller_package() -> str:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") in (__name__, _MODULE):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0]
