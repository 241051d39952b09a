"""An ordinary tensor whose value is fetched from other ranks only if something reads it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from shardir.frontend.tracing.tape import substitute
from shardir.interop.private import subclasses
from shardir.interop.private.tensor_meta import Meta
from shardir.interop.private.tracing import NO_TORCH_FUNCTION


class DeferredOutput(torch.Tensor):
    """A tensor that calls `fetch` at its first use, so that unused logits cost no communication.

    The first op on it is collective, and the result of any op is an ordinary tensor.
    """

    __torch_function__ = NO_TORCH_FUNCTION  # pyright: ignore[reportAssignmentType]
    fetch: Callable[[], torch.Tensor]

    @staticmethod
    def of(fetch: Callable[[], torch.Tensor], meta: Meta, device: torch.device) -> DeferredOutput:
        """Returns a tensor of the shape and dtype in `meta`, which calls `fetch` at most once."""
        tensor = subclasses.wrapper(DeferredOutput, meta, device)
        tensor.fetch = cache(fetch)
        return tensor

    @classmethod
    def __torch_dispatch__(  # pyright: ignore
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = substitute(
            [args, kwargs or {}], DeferredOutput, lambda tensor: tensor.fetch()
        )
        return func(*args, **kwargs)

    def tolist(self) -> Any:
        return self.fetch().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.view_as(self).numpy(force=force)

    def data_ptr(self) -> int:
        return self.fetch().data_ptr()

    def __reduce_ex__(self, protocol: Any) -> Any:  # pyright: ignore
        return self.detach().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        """Shows no values, so that one rank can print it."""
        return f"DeferredOutput(size={tuple(self.shape)}, dtype={self.dtype})"
