"""Packs several tensors into the one flat buffer that a collective takes, and unpacks them.

A `FlatBuffer` holds whole tensors, one after the other. A `Packing` holds, for each rank of a group
in turn, that rank's piece of each tensor.
"""

import math
from collections.abc import Sequence
from itertools import chain, starmap
from typing import NamedTuple

import torch

from shardir.backend.collectives.piece_index import PieceIndex, index_of, period_of
from shardir.dialects.dist.layout import Shape
from shardir.interop.private.kernels import zero_all
from shardir.passes.resharding.pieces import Piece

Tensors = Sequence[torch.Tensor]

ALIGNMENT = 16
"""In bytes. CUDA's matmuls and vectorized kernels are slower on a tensor that starts elsewhere."""


class FlatBuffer:
    """Lays out tensors in one buffer, at multiples of `ALIGNMENT` bytes, with zeros between."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype) -> None:
        self.shapes = shapes
        self.dtype = dtype
        sizes = [math.prod(shape) for shape in shapes]
        self._gaps = _gaps(sizes, dtype)
        self._splits = [length for pair in zip(sizes, self._gaps, strict=True) for length in pair]
        self.payload = sum(sizes)
        """The elements of the tensors, without the gaps."""
        self.total = sum(self._splits)

    def pack(self, tensors: Tensors) -> torch.Tensor:
        return _joined([tensor.reshape(-1) for tensor in tensors], self._gaps)

    def empty(self, device: torch.device) -> torch.Tensor:
        """Returns a buffer with zeros in its gaps, whose views are yet to be written."""
        buffer = torch.empty(self.total, dtype=self.dtype, device=device)
        if self.total > self.payload:
            zero_all([gap for gap in buffer.split_with_sizes(self._splits)[1::2] if gap.numel()])
        return buffer

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """Returns the tensors, as views of `buffer`."""
        parts = buffer.split_with_sizes(self._splits)[::2] if len(self.shapes) > 1 else [buffer]
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]


class Packing:
    """Lays out the pieces of some tensors in one buffer, by rank and then by tensor.

    There are three ways to copy, and the cheapest that fits is chosen once. One tensor whose pieces
    are in order already is the buffer. If all tensors split evenly, each moves with one reshape.
    Otherwise each piece is copied on its own.
    """

    def __init__(
        self,
        shapes: Sequence[Shape],
        pieces: Sequence[Sequence[Piece | None]],
        aligned_as: torch.dtype | None = None,
    ) -> None:
        """`pieces` has, for each tensor, its piece for each rank.

        With the dtype `aligned_as`, each rank's part is laid out as a `FlatBuffer` of its pieces.
        Such a packing can only `pack`.
        """
        self.shapes = list(shapes)
        self.count = len(pieces[0])
        by_rank = list(zip(*pieces, strict=True))
        sizes = [[piece.size if piece else 0 for piece in held] for held in by_rank]
        self._gaps = [_gaps(row, aligned_as) if aligned_as else [0] * len(row) for row in sizes]
        self.payloads = [sum(row) for row in sizes]
        """The elements of each rank's pieces."""
        self.sizes = [sum(row) + sum(gaps) for row, gaps in zip(sizes, self._gaps, strict=True)]
        """The elements of each rank's part of the buffer, with its gaps."""
        self.total = sum(self.sizes)
        self.is_flat = len(pieces) == 1 and _in_order(pieces[0], shapes[0])
        """Whether the one tensor, if contiguous, already is the buffer."""
        self._blocks = [_blocks(row) for row in pieces]
        self._is_even = all(self._blocks)
        self._widths = [math.prod(shape) // self.count for shape in shapes]
        self._parts: list[tuple[int, PieceIndex]] = []
        """For each piece in the buffer, which tensor it is of, and where in that it lies."""
        self._part_gaps: list[int] = []
        if not self._is_even:
            for held, gaps in zip(by_rank, self._gaps, strict=True):
                self._parts += [(at, index_of(piece)) for at, piece in enumerate(held) if piece]
                self._part_gaps += [gap for gap, piece in zip(gaps, held, strict=True) if piece]

    def pack(self, tensors: Tensors) -> torch.Tensor:
        if self.is_flat:
            return tensors[0].contiguous().view(-1)
        if self._is_even:
            rows = list(starmap(self._rows, zip(tensors, self._blocks, strict=True)))
            return _joined(rows, self._gaps[0]).view(-1)
        parts = [index.read(tensors[at]).reshape(-1) for at, index in self._parts]
        return _joined(parts, self._part_gaps) if parts else tensors[0].new_empty(0)

    def unpack(self, buffer: torch.Tensor, into: Tensors | None = None) -> Tensors:
        """Copies the pieces into contiguous tensors, which are new unless given."""
        into = into or [buffer.new_empty(shape) for shape in self.shapes]
        if not self._is_even:
            parts = buffer.split([index.size for _, index in self._parts]) if self._parts else ()
            for (at, index), part in zip(self._parts, parts, strict=True):
                index.write(into[at], part)
        elif max(self._blocks) == 1:
            rows = [tensor.view(self.count, -1) for tensor in into]
            torch.split_with_sizes_copy(buffer.view(self.count, -1), self._widths, 1, out=rows)
        else:
            parts = buffer.view(self.count, -1).split(self._widths, 1)
            for tensor, blocks, part in zip(into, self._blocks, parts, strict=True):
                by_block = part.view(self.count, blocks, -1).transpose(0, 1)
                tensor.view(blocks, self.count, -1).copy_(by_block)
        return into

    def _rows(self, tensor: torch.Tensor, blocks: int) -> torch.Tensor:
        """Returns a tensor that splits evenly as a matrix, whose rows are the ranks' pieces."""
        if blocks > 1:
            tensor = tensor.reshape(blocks, self.count, -1).transpose(0, 1)
        return tensor.reshape(self.count, -1)


def _gaps(sizes: Sequence[int], dtype: torch.dtype) -> list[int]:
    """Returns how many elements must follow each tensor for the next one to be aligned."""
    multiple = max(ALIGNMENT // dtype.itemsize, 1)
    return [-size % multiple for size in sizes[:-1]] + [0]


def _joined(parts: Tensors, gaps: Sequence[int]) -> torch.Tensor:
    """Concatenates along the last dim, with `gaps[i]` zeros after part `i`."""
    if not any(gaps):
        return torch.cat(list(parts), -1) if len(parts) > 1 else parts[0].contiguous()
    zeros = {gap: parts[0].new_zeros(*parts[0].shape[:-1], gap) for gap in set(gaps) if gap}
    spaced = ([part, zeros[gap]] if gap else [part] for part, gap in zip(parts, gaps, strict=True))
    return torch.cat(list(chain.from_iterable(spaced)), -1)


class _Span(NamedTuple):
    """A piece that is the same `positions` of each of some equal blocks of a flattened tensor."""

    blocks: int
    positions: range
    block_size: int


def _span(piece: Piece) -> _Span | None:
    """Returns a piece as a span, or None if it is too irregular for that."""
    sizes = zip(piece.within, piece.shape, strict=True)
    cut_dims = [dim for dim, (size, held) in enumerate(sizes) if held < size]
    if not cut_dims:
        return _Span(1, range(piece.size), piece.size)
    dim = cut_dims[0]
    runs = piece.runs[dim]
    if len(cut_dims) > 1 or (period := period_of(piece.within[dim], runs)) is None:
        return None
    inner = math.prod(piece.within[dim + 1 :])
    block_size = period * inner
    positions = range(runs[0].start * inner, runs[0].stop * inner)
    return _Span(math.prod(piece.within) // block_size, positions, block_size)


def _in_order(pieces: Sequence[Piece | None], shape: Shape) -> bool:
    """Whether the pieces, end to end, are the flattened tensor."""
    position = 0
    for piece in filter(None, pieces):
        span = _span(piece)
        if span is None or span.blocks != 1 or span.positions.start != position:
            return False
        position = span.positions.stop
    return position == math.prod(shape)


def _blocks(pieces: Sequence[Piece | None]) -> int:
    """Returns the `b` for which rank i's piece is `tensor.view(b, ranks, -1)[:, i]`, or else 0."""
    spans = [piece and _span(piece) for piece in pieces]
    if not spans[0]:
        return 0
    blocks = spans[0].blocks
    width = len(spans[0].positions)
    ranks = len(pieces)
    even = [_Span(blocks, range(i * width, (i + 1) * width), width * ranks) for i in range(ranks)]
    return blocks if spans == even else 0
