"""`Meta`: the shape, strides, offset and dtype of a tensor, as a value that can be a key."""

import math
from typing import Any, NamedTuple

import torch

from shardir.dialects.sizes import estimate, is_static
from shardir.interop.private.sym_nodes import from_torch, to_torch
from shardir.support.caches import shape_cache


class Meta(NamedTuple):
    """How a tensor lies in its storage. Sizes that are symbolic are the IR's, and not torch's."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Meta":
        if not tensor._has_symbolic_sizes_strides:  # pyright: ignore[reportAttributeAccessIssue]
            return Meta(
                tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype
            )
        shape = tuple(map(from_torch, tensor.shape))
        stride = tuple(map(from_torch, tensor.stride()))
        return Meta(shape, stride, from_torch(tensor.storage_offset()), tensor.dtype)

    @staticmethod
    def like(tensor: torch.Tensor, dtype: torch.dtype) -> "Meta":
        """Returns that of `torch.empty_like`: no gaps or overlaps, and the same order of dims."""
        if tensor.is_contiguous():
            return Meta.dense(tuple(tensor.shape), dtype)
        blank = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
        return Meta.of(torch.empty_like(blank, dtype=dtype))

    @staticmethod
    @shape_cache
    def dense(shape: tuple[int, ...], dtype: torch.dtype) -> "Meta":
        """Returns that of a contiguous tensor."""
        strides = (
            math.prod(size for size in shape[dim + 1 :] if size != 0) for dim in range(len(shape))
        )
        return Meta(shape, tuple(strides), 0, dtype)

    @property
    def is_static(self) -> bool:
        return is_static((*self.shape, *self.stride, self.offset))

    @property
    def order(self) -> list[int]:
        """The dims, from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda dim: -estimate(self.stride[dim]))

    def resized(self, shape: tuple[int, ...]) -> "Meta":
        """Returns that of another shape, with no gaps, and with the dims in the same order."""
        order = self.order
        packed = Meta.dense(tuple(shape[dim] for dim in order), self.dtype)
        stride = tuple(packed.stride[order.index(dim)] for dim in range(len(shape)))
        return Meta(shape, stride, 0, self.dtype)

    def for_torch(self) -> tuple[list[Any], list[Any], Any]:
        """Returns the shape, the strides and the offset, with a `SymInt` for each symbolic one."""
        return (
            list(map(to_torch, self.shape)),
            list(map(to_torch, self.stride)),
            to_torch(self.offset),
        )

    def zeros(self, device: str) -> torch.Tensor:
        """Returns a tensor of zeros that lies in a new storage in just this way."""
        spans = (
            (size - 1) * step
            for size, step in zip(self.shape, self.stride, strict=True)
            if size != 0
        )
        count = to_torch(self.offset + sum(spans) + 1)
        make = torch.empty if device == "meta" else torch.zeros
        return make(count, dtype=self.dtype, device=device).as_strided(*self.for_torch())
