"""Taking over ops that torch splits up above autograd, where a dispatch mode sees only the parts."""

from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.library import _scoped_library


@contextmanager
def overriding(kernels: Mapping[Any, Callable[..., Any]]) -> Generator[None]:
    """Sends every call of each op to its kernel, however the model imported the function."""
    with _scoped_library("aten", "IMPL") as library:
        for op, kernel in kernels.items():
            library.impl(op, kernel, "AutogradCPU")
            library.impl(op, kernel, "AutogradCUDA")
        yield


def composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs torch's own decomposition of an op, also while the op is overridden."""
    return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
