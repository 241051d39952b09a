"""Refuses to load a quantized weight that is packed in another way than the model's.

Its parts can have the same names and shapes, and only the model says how their bits are read.
"""

from collections.abc import Mapping

import torch

from shardir.frontend.tracing.model_tensors import ModelTensor
from shardir.frontend.tracing.unread import Unread
from shardir.interop.quantized import CODE_BOOK, quant_type_of
from shardir.runtime.shards import ShardedTensor
from shardir.support.errors import ShardirError


def require_same_packing(
    parts: Mapping[str, ModelTensor], tensors: Mapping[str, torch.Tensor], source: str
) -> None:
    """Raises if one of `tensors` would give the part of its name another meaning."""
    for name in filter(tensors.__contains__, parts):
        ours, theirs = _packings(parts[name], tensors[name])
        if ours != theirs:
            raise ShardirError(
                f"{name.removesuffix(CODE_BOOK)!r} is packed as {theirs} in {source}, but as "
                f"{ours} in the model; quantize the model with the settings that were saved"
            )


def _packings(state: ModelTensor, given: torch.Tensor) -> tuple[object, object]:
    """Returns what a part tells of the model's packing, and of the given one.

    A code book tells its 4-bit type. Packed data and 8-bit scales tell their dtype, since no cast
    keeps their meaning. Other scales tell nothing.
    """
    assert state.part is not None
    if state.part.suffix == CODE_BOOK:
        codes = given.full_tensor() if isinstance(given, Unread | ShardedTensor) else given
        return state.part.table["quant_type"], quant_type_of(codes)
    dtypes = state.tensor.dtype, given.dtype
    is_packed = not state.part.suffix or any(dtype.itemsize == 1 for dtype in dtypes)
    return dtypes if is_packed else (None, None)
