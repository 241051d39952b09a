"""Tensors that are not read yet, on which a library's own conversion code can run.

Joining, splitting, transposing and casting work on a tensor's chunks, so each rank still reads just
the chunks under its shards. Any other op gives one chunk, which reads the op's operands whole and
runs it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.node import map_aggregate

from shardir.checkpoint.chunks import Block, Chunk, Stored, fill, one_chunk, read_whole, row_ranges
from shardir.dialects.dist.layout import Shape
from shardir.frontend.tracing.unread import Unread, is_flat
from shardir.support.errors import ShardirError


class DeferredRead(Unread):
    """A meta tensor that knows where its values are stored. Ops on it give others like it."""

    stored: Stored

    @staticmethod
    def of(stored: Stored) -> "DeferredRead":
        tensor = _meta(stored).as_subclass(DeferredRead)
        tensor.stored = stored
        return tensor

    def identity(self) -> object:
        return self.stored.sources, self.stored.shape, self.stored.dtype

    def full_tensor(self) -> torch.Tensor:
        return read_whole(self.stored)

    def fill_blocks(self, blocks: Sequence[Block]) -> None:
        fill(blocks, self.stored)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__.partition(".")[0]  # an ATen op's is followed by its overload
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place or name == "__setitem__":
            raise ShardirError(f"{name} writes in place, which cannot be done slice by slice")
        result = _call(func, args, kwargs, _meta)
        metas = list(result) if isinstance(result, tuple | list) else [result]
        if not any(isinstance(meta, torch.Tensor) for meta in metas):
            return result
        outputs = None
        if name in _CHUNK_OPS:
            outputs = _call(partial(_CHUNK_OPS[name], metas), args, kwargs, lambda stored: stored)
        outputs = outputs or _computed(func, args, kwargs, metas)
        tensors = [DeferredRead.of(stored) for stored in outputs]
        return tuple(tensors) if isinstance(result, tuple | list) else tensors[0]


def _meta(stored: Stored) -> torch.Tensor:
    return torch.empty(stored.shape, dtype=stored.dtype, device="meta")


def _call(
    func: Callable[..., Any], args: Any, kwargs: Any, replace: Callable[[Stored], Any]
) -> Any:
    """Calls `func`, with `replace(x.stored)` in place of each deferred argument x."""
    args, kwargs = map_aggregate(
        (args, kwargs), lambda x: replace(x.stored) if isinstance(x, DeferredRead) else x
    )
    return func(*args, **kwargs)


def _computed(func: Any, args: Any, kwargs: Any, metas: Sequence[torch.Tensor]) -> list[Stored]:
    """Returns an op's results as single chunks, which read the operands whole and run it."""
    operands: list[Stored] = []
    _call(lambda *_, **__: None, args, kwargs, operands.append)

    def read(index: int) -> torch.Tensor:
        result = _call(func, args, kwargs, read_whole)
        return result[index] if isinstance(result, tuple | list) else result

    sources = _sources(operands)
    return [
        one_chunk(tuple(meta.shape), meta.dtype, partial(read, index), sources)
        for index, meta in enumerate(metas)
    ]


def _sources(operands: Sequence[Stored]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for operand in operands for name in operand.sources))


def _cat(
    results: Sequence[torch.Tensor], tensors: Sequence[Any], dim: int = 0
) -> list[Stored] | None:
    if not all(isinstance(tensor, Stored) for tensor in tensors):
        return None
    chunks = []
    start = 0
    for stored in tensors:
        for chunk in stored.chunks:
            offsets = _with(chunk.offsets, dim, start + chunk.offsets[dim])
            chunks.append(chunk._replace(offsets=offsets))
        start += stored.shape[dim]
    return [Stored(tuple(results[0].shape), results[0].dtype, chunks, _sources(tensors))]


def _stack(
    results: Sequence[torch.Tensor], tensors: Sequence[Any], dim: int = 0
) -> list[Stored] | None:
    if not all(isinstance(tensor, Stored) for tensor in tensors):
        return None
    dim %= results[0].ndim

    def insert(numbers: Shape, new: int) -> Shape:
        return (*numbers[:dim], new, *numbers[dim:])

    slices = [_reindexed(stored, insert, lambda data: data.unsqueeze(dim)) for stored in tensors]
    return _cat(results, slices, dim)


def _split(
    results: Sequence[torch.Tensor], stored: Stored, _: object, dim: int = 0
) -> list[Stored]:
    parts = []
    start = 0
    for result in results:
        end = start + result.shape[dim]
        chunks = [
            _cropped(chunk, dim, start, end)
            for chunk in stored.chunks
            if chunk.offsets[dim] < end and start < chunk.offsets[dim] + chunk.sizes[dim]
        ]
        parts.append(stored._replace(shape=tuple(result.shape), chunks=chunks))
        start = end
    return parts


def _cropped(chunk: Chunk, dim: int, start: int, end: int) -> Chunk:
    """Returns a chunk's part between `start` and `end` along a dim, with offsets from `start`."""
    first = max(start, chunk.offsets[dim])
    size = min(end, chunk.offsets[dim] + chunk.sizes[dim]) - first
    return chunk._replace(
        offsets=_with(chunk.offsets, dim, first - start),
        sizes=_with(chunk.sizes, dim, size),
        read=lambda: chunk.read().narrow(dim, first - chunk.offsets[dim], size),
    )


def _transpose(_: object, stored: Stored, dim0: int, dim1: int) -> list[Stored]:
    def swap(numbers: Shape, _: int) -> Shape:
        return _with(_with(numbers, dim0, numbers[dim1]), dim1, numbers[dim0])

    return [_reindexed(stored, swap, lambda data: data.transpose(dim0, dim1))]


def _view(results: Sequence[torch.Tensor], stored: Stored, *_: object) -> list[Stored] | None:
    """Gives a flat tensor rows. Each chunk of those reads the run of elements that it holds."""
    shape = tuple(results[0].shape)
    if not (is_flat(stored.shape) and shape and results[0].dtype == stored.dtype):
        return None
    ones = stored.shape[1:]

    def read(offsets: Shape, sizes: Shape) -> torch.Tensor:
        run = torch.empty(math.prod(sizes), *ones, dtype=stored.dtype, device="cpu")
        fill([((offsets[0] * math.prod(shape[1:]), *(0 for _ in ones)), run)], stored)
        return run.view(sizes)

    boxes = row_ranges(shape, stored.dtype.itemsize)
    chunks = [Chunk(*box, partial(read, *box), lambda: None) for box in boxes]
    return [stored._replace(shape=shape, chunks=chunks)]


def _cast(
    results: Sequence[torch.Tensor], stored: Stored, *_: object, **__: object
) -> list[Stored]:
    dtype = results[0].dtype
    chunks = [_then(chunk, lambda data: data.to(dtype)) for chunk in stored.chunks]
    return [stored._replace(dtype=dtype, chunks=chunks)]


def _reindexed(
    stored: Stored,
    index: Callable[[Shape, int], Shape],
    view: Callable[[torch.Tensor], torch.Tensor],
) -> Stored:
    """Returns a tensor with its dims rearranged.

    `view` rearranges a chunk's data, and `index` does the same to offsets or sizes. Its second
    argument is the number for a new dim: 0 in offsets, and 1 in sizes.
    """
    chunks = [
        _then(chunk, view)._replace(offsets=index(chunk.offsets, 0), sizes=index(chunk.sizes, 1))
        for chunk in stored.chunks
    ]
    return stored._replace(shape=index(stored.shape, 1), chunks=chunks)


def _then(chunk: Chunk, function: Callable[[torch.Tensor], torch.Tensor]) -> Chunk:
    """Returns a chunk that applies a function to what it reads."""
    return chunk._replace(read=lambda: function(chunk.read()))


def _with(numbers: Shape, dim: int, number: int) -> Shape:
    changed = list(numbers)
    changed[dim] = number
    return tuple(changed)


_CHUNK_OPS: dict[str, Callable[..., list[Stored] | None]] = {
    "cat": _cat,
    "stack": _stack,
    "chunk": _split,
    "split": _split,
    "split_with_sizes": _split,
    "to": _cast,
    "transpose": _transpose,
    "view": _view,
    "contiguous": lambda _, stored: [stored],
}
"""The ops that work chunk by chunk.

Each takes the op's results on the meta device and then its arguments. It returns None where it
cannot do the op.
"""
