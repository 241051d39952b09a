"""Tracing under the `torch.autocast` of the device that the step runs on. Its casts become ops of the program."""

from collections.abc import Generator
from contextlib import contextmanager, nullcontext

import torch

from shardir.interop.private.cuda_autocast import autocasting_as_cuda


@contextmanager
def autocasting_for(device_type: str) -> Generator[None]:
    # Autocast keeps its casts of weights until the outermost block ends. None may enter a trace, or outlive one.
    torch.clear_autocast_cache()
    try:
        with autocasting_as_cuda() if device_type == "cuda" else nullcontext():
            yield
    finally:
        torch.clear_autocast_cache()
