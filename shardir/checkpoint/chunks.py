"""Stored tensors as sets of dense chunks, which any layout can be filled from."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from shardir.dialects.dist.layout import Shape
from shardir.runtime.sharded_state import ShardedState, Variable, window

CHUNK_BYTES = 32 << 20
"""Bounds the memory that a save or a load needs beyond the state, and what a rank reads in vain."""

Block = tuple[Shape, torch.Tensor]
"""A dense part of a tensor in memory: its offsets in the whole, and its values."""


class Chunk(NamedTuple):
    """A dense part of a stored tensor, which is read in one piece."""

    offsets: Shape
    sizes: Shape
    read: Callable[[], torch.Tensor]
    verify: Callable[[], object]
    """Raises a `ShardirError` if `read` would, or would give other values than were saved."""


class Stored(NamedTuple):
    """A tensor that is read chunk by chunk, when it is needed."""

    shape: Shape
    dtype: torch.dtype
    chunks: Sequence[Chunk]
    sources: tuple[str, ...] = ()
    """The names that the tensors it is made from had, before any conversion."""


def one_chunk(
    shape: Shape, dtype: torch.dtype, read: Callable[[], torch.Tensor], sources: tuple[str, ...]
) -> Stored:
    """Returns a tensor that can only be read whole, and has nothing to verify."""
    return Stored(shape, dtype, [Chunk((0,) * len(shape), shape, read, lambda: None)], sources)


def read_whole(stored: Stored) -> torch.Tensor:
    if len(stored.chunks) == 1:
        return stored.chunks[0].read()
    whole = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    fill([((0,) * whole.ndim, whole)], stored)
    return whole


def row_ranges(
    sizes: Shape, item_size: int, most_bytes: int = CHUNK_BYTES
) -> Iterator[tuple[Shape, Shape]]:
    """Yields the offsets and sizes of the chunks that a block is cut into along dim 0.

    A chunk has at most `most_bytes`, or else one row. An empty block has no chunks.
    """
    if not sizes:
        yield (), ()
    elif math.prod(sizes):
        count, *row = sizes
        row_bytes = math.prod(row) * item_size
        rows = max(1, min(most_bytes, CHUNK_BYTES) // row_bytes)
        zeros = (0,) * len(row)
        for start in range(0, count, rows):
            yield (start, *zeros), (min(rows, count - start), *row)


def blocks_of(state: ShardedState, value: Variable) -> list[Block]:
    """Returns this process's blocks of all a variable's copies, such as a weight and its master."""
    return [
        (box.offsets, block) for entry in value.entries for _, box, block in state.blocks(entry)
    ]


def needed(stored: Stored, blocks: Sequence[Block]) -> list[Chunk]:
    """Returns the chunks that overlap any of the blocks."""
    return [
        chunk
        for chunk in stored.chunks
        if any(_overlap(chunk, offsets, block.shape) for offsets, block in blocks)
    ]


def fill(blocks: Sequence[Block], stored: Stored) -> None:
    """Copies into each block its part of `stored`, reading each chunk once."""
    for chunk in needed(stored, blocks):
        data = chunk.read()
        for offsets, block in blocks:
            if overlap := _overlap(chunk, offsets, block.shape):
                start, sizes = overlap
                in_block = _minus(start, offsets)
                in_chunk = _minus(start, chunk.offsets)
                window(block, in_block, sizes).copy_(window(data, in_chunk, sizes))
        del data  # or it would stay alive while the next chunk is read


def tiles(shape: Shape, boxes: Sequence[tuple[Shape, Shape]]) -> bool:
    """Whether each element of a tensor lies in exactly one of the boxes (offsets and sizes).

    It cuts the tensor into slabs at the boxes' edges, one dim after another. What is left are cells
    that no edge crosses, and each of those must be in one box.
    """
    if not all(_is_within(shape, *box) for box in boxes):
        return False
    slabs = {frozenset(range(len(boxes)))}  # a slab is known by the boxes that reach into it
    for dim, size in enumerate(shape):
        spans = [(offsets[dim], offsets[dim] + sizes[dim]) for offsets, sizes in boxes]
        thinner: set[frozenset[int]] = set()
        for slab in slabs:
            thinner.update(_slabs(size, {box: spans[box] for box in slab}))
        slabs = thinner
    return all(len(cell) == 1 for cell in slabs)


def _is_within(shape: Shape, offsets: Shape, sizes: Shape) -> bool:
    if not len(shape) == len(offsets) == len(sizes):
        return False
    return all(
        0 <= start <= start + size <= end
        for start, size, end in zip(offsets, sizes, shape, strict=True)
    )


def _slabs(size: int, spans: Mapping[int, tuple[int, int]]) -> list[frozenset[int]]:
    """Returns the boxes that reach into each slab of a dim, given where each starts and ends."""
    edges = sorted({0, size}.union(*spans.values()))
    slabs: list[list[int]] = [[] for _ in edges[1:]]
    for box, (start, end) in spans.items():
        for slab in slabs[bisect_left(edges, start) : bisect_left(edges, end)]:
            slab.append(box)
    return [frozenset(slab) for slab in slabs]


def _overlap(
    chunk: Chunk, offsets: Sequence[int], sizes: Sequence[int]
) -> tuple[Shape, Shape] | None:
    """Returns the offsets and sizes of what a chunk and a box have in common, if anything."""
    start = tuple(map(max, chunk.offsets, offsets))
    end = tuple(map(min, _plus(chunk.offsets, chunk.sizes), _plus(offsets, sizes)))
    common = _minus(end, start)
    return (start, common) if all(size > 0 for size in common) else None


def _plus(left: Sequence[int], right: Sequence[int]) -> Shape:
    return tuple(a + b for a, b in zip(left, right, strict=True))


def _minus(left: Sequence[int], right: Sequence[int]) -> Shape:
    return tuple(a - b for a, b in zip(left, right, strict=True))
