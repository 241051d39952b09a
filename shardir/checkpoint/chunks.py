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
"""A dense part of a tensor, after its offsets in the whole."""


class Chunk(NamedTuple):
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
    """The offsets and sizes that cut a block along dim 0 into chunks of at most `most_bytes`, or of one row."""
    if not sizes:
        yield (), ()
    elif math.prod(sizes):
        rows = max(1, min(most_bytes, CHUNK_BYTES) // (math.prod(sizes[1:]) * item_size))
        for start in range(0, sizes[0], rows):
            yield (start, *(0 for _ in sizes[1:])), (min(rows, sizes[0] - start), *sizes[1:])


def blocks_of(state: ShardedState, value: Variable) -> list[Block]:
    return [
        (box.offsets, block) for entry in value.entries for _, box, block in state.blocks(entry)
    ]


def needed(stored: Stored, blocks: Sequence[Block]) -> list[Chunk]:
    return [
        c
        for c in stored.chunks
        if any(_overlap(c, offsets, block.shape) for offsets, block in blocks)
    ]


def fill(blocks: Sequence[Block], stored: Stored) -> None:
    """Copies into each block its part of `stored`, reading each chunk once."""
    for chunk in needed(stored, blocks):
        data = chunk.read()
        for offsets, block in blocks:
            if overlap := _overlap(chunk, offsets, block.shape):
                start, sizes = overlap
                window(block, _minus(start, offsets), sizes).copy_(
                    window(data, _minus(start, chunk.offsets), sizes)
                )
        del data  # or it would stay alive while the next chunk is read


def tiles(shape: Shape, boxes: Sequence[tuple[Shape, Shape]]) -> bool:
    """Whether each element of a tensor lies in exactly one of the boxes, which are offsets and sizes.

    Cuts the tensor into slabs at the boxes' edges, one dim after another. What is left are cells that no edge crosses.
    """
    if not all(_is_within(shape, *box) for box in boxes):
        return False
    slabs = {frozenset(range(len(boxes)))}
    for dim, size in enumerate(shape):
        spans = [(offsets[dim], offsets[dim] + sizes[dim]) for offsets, sizes in boxes]
        slabs = {
            thinner for slab in slabs for thinner in _slabs(size, {box: spans[box] for box in slab})
        }
    return all(len(cell) == 1 for cell in slabs)


def _is_within(shape: Shape, offsets: Shape, sizes: Shape) -> bool:
    if not len(shape) == len(offsets) == len(sizes):
        return False
    return all(
        0 <= start <= start + size <= end
        for start, size, end in zip(offsets, sizes, shape, strict=True)
    )


def _slabs(size: int, spans: Mapping[int, tuple[int, int]]) -> list[frozenset[int]]:
    """The boxes that reach into each slab of a dim, given where each box starts and ends along it."""
    edges = sorted({0, size}.union(*spans.values()))
    slabs: list[list[int]] = [[] for _ in edges[1:]]
    for box, (start, end) in spans.items():
        for slab in slabs[bisect_left(edges, start) : bisect_left(edges, end)]:
            slab.append(box)
    return [frozenset(slab) for slab in slabs]


def _overlap(
    chunk: Chunk, offsets: Sequence[int], sizes: Sequence[int]
) -> tuple[Shape, Shape] | None:
    start = tuple(map(max, chunk.offsets, offsets))
    ends = (
        min(a + m, b + n)
        for a, m, b, n in zip(chunk.offsets, chunk.sizes, offsets, sizes, strict=True)
    )
    common = _minus(tuple(ends), start)
    return (start, common) if all(size > 0 for size in common) else None


def _minus(left: Sequence[int], right: Sequence[int]) -> Shape:
    return tuple(a - b for a, b in zip(left, right, strict=True))
