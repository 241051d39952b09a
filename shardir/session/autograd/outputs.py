"""Making a distributed model's outputs ordinary tensors, which every rank holds whole."""

import math
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from shardir.eager.live.tensor import LiveTensor, as_tensor
from shardir.interop import trees
from shardir.runtime.shards import Shards

_gathers_small: ContextVar[bool] = ContextVar("gathers_small", default=False)


def gathered(value: Any) -> Any:
    """Returns `value` with an ordinary tensor in place of each live one. Collective."""
    return trees.map_tensors(
        value, lambda _, x: x.full_tensor() if isinstance(x, LiveTensor) else x
    )


@contextmanager
def gathering_small_outputs() -> Generator[None]:
    """In this block, a call returns whole each output that has at most one number for each token.

    That suits a loop in which every rank holds the global batch. Its losses and metrics then need
    no communication.
    """
    token = _gathers_small.set(True)
    try:
        yield
    finally:
        _gathers_small.reset(token)


def as_output(shards: Shards, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns the tensor that the caller gets for one of a program's results. Collective."""
    if _gathers_small.get() and _is_small(shards.layout.shape, inputs):
        return shards.whole()
    return as_tensor(shards.reduced())


def _is_small(shape: Sequence[int], inputs: Sequence[torch.Tensor]) -> bool:
    return len(shape) <= 2 and any(math.prod(shape) <= tensor.numel() for tensor in inputs)
