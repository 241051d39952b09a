"""The flat buffers of collectives: for each rank of a group in turn, its piece of each tensor."""

import math
from collections.abc import Sequence
from itertools import chain

import torch

from shardir.backend.comm.regions import Region, period_of, region_of
from shardir.dialects.dist.layout import Shape
from shardir.interop.private.kernels import zero_all
from shardir.passes.resharding.pieces import Piece

Tensors = Sequence[torch.Tensor]

ALIGNMENT = 16
"""In bytes. CUDA's matmuls and vectorized kernels take a slower path for a tensor that starts anywhere else."""


class FlatBuffer:
    """Tensors in one flat buffer, each at a multiple of `ALIGNMENT` bytes. The gaps between them hold zeros."""

    def __init__(self, shapes: Sequence[Shape], dtype: torch.dtype) -> None:
        self.shapes, self.dtype = shapes, dtype
        sizes = [math.prod(shape) for shape in shapes]
        self._gaps = _gaps(sizes, dtype)
        self._splits = [length for pair in zip(sizes, self._gaps, strict=True) for length in pair]
        self.payload = sum(sizes)
        """The elements of the tensors, without the gaps."""
        self.total = sum(self._splits)

    def pack(self, tensors: Tensors) -> torch.Tensor:
        return _joined([tensor.reshape(-1) for tensor in tensors], self._gaps)

    def empty(self, device: torch.device) -> torch.Tensor:
        """A buffer whose views are yet to be written."""
        buffer = torch.empty(self.total, dtype=self.dtype, device=device)
        if self.total > self.payload:
            zero_all([gap for gap in buffer.split_with_sizes(self._splits)[1::2] if gap.numel()])
        return buffer

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        parts = buffer.split_with_sizes(self._splits)[::2] if len(self.shapes) > 1 else [buffer]
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]


class Packing:
    """Built from each tensor's shape and its piece for each rank.

    With `aligned_as`, a dtype, each rank's part is laid out as a `FlatBuffer` of its pieces. That is only for `pack`.
    """

    def __init__(
        self, shapes: Sequence[Shape], pieces: Sequence[Sequence[Piece | None]], aligned_as: torch.dtype | None = None
    ) -> None:
        self.shapes, self.count = list(shapes), len(pieces[0])
        by_rank = list(zip(*pieces, strict=True))
        sizes = [[piece.size if piece else 0 for piece in held] for held in by_rank]
        self._gaps = [_gaps(row, aligned_as) if aligned_as else [0] * len(row) for row in sizes]
        self.payloads = [sum(row) for row in sizes]
        """The elements of each rank's pieces."""
        self.sizes = [payload + sum(gaps) for payload, gaps in zip(self.payloads, self._gaps, strict=True)]
        """The elements of each rank's part of the buffer, with its gaps."""
        self.total = sum(self.sizes)
        self.is_flat = len(pieces) == 1 and _in_order(pieces[0], shapes[0])
        """Whether the one tensor, if contiguous, already is the buffer."""
        self._blocks = [_blocks(row) for row in pieces]
        self._is_even = all(self._blocks)
        self._widths = [math.prod(shape) // self.count for shape in shapes]
        self._parts: list[tuple[int, Region]] = []
        self._part_gaps: list[int] = []
        for held, gaps in () if self._is_even else zip(by_rank, self._gaps, strict=True):
            self._parts += [(index, region_of(piece)) for index, piece in enumerate(held) if piece]
            self._part_gaps += [gap for gap, piece in zip(gaps, held, strict=True) if piece]

    def pack(self, tensors: Tensors) -> torch.Tensor:
        if self.is_flat:
            return tensors[0].contiguous().view(-1)
        if self._is_even:
            rows = [self._rows(tensor, blocks) for tensor, blocks in zip(tensors, self._blocks, strict=True)]
            return _joined(rows, self._gaps[0]).view(-1)
        parts = [region.read(tensors[index]).reshape(-1) for index, region in self._parts]
        return _joined(parts, self._part_gaps) if parts else tensors[0].new_empty(0)

    def unpack(self, buffer: torch.Tensor, into: Tensors | None = None) -> Tensors:
        """Copies the pieces into contiguous tensors, which are new unless given."""
        into = into or [buffer.new_empty(shape) for shape in self.shapes]
        if not self._is_even:
            parts = buffer.split([region.size for _, region in self._parts]) if self._parts else ()
            for (i, region), part in zip(self._parts, parts, strict=True):
                region.write(into[i], part)
        elif max(self._blocks) == 1:
            rows = [tensor.view(self.count, -1) for tensor in into]
            torch.split_with_sizes_copy(buffer.view(self.count, -1), self._widths, 1, out=rows)
        else:
            parts = buffer.view(self.count, -1).split(self._widths, 1)
            for tensor, blocks, part in zip(into, self._blocks, parts, strict=True):
                tensor.view(blocks, self.count, -1).copy_(part.view(self.count, blocks, -1).transpose(0, 1))
        return into

    def _rows(self, tensor: torch.Tensor, blocks: int) -> torch.Tensor:
        """One row for each rank."""
        if blocks > 1:
            tensor = tensor.reshape(blocks, self.count, -1).transpose(0, 1)
        return tensor.reshape(self.count, -1)


def concatenate(tensors: Tensors) -> torch.Tensor:
    """Tensors end to end, as one flat buffer with no gaps. One contiguous tensor is not copied."""
    return _joined([tensor.reshape(-1) for tensor in tensors], [0] * len(tensors))


def _gaps(sizes: Sequence[int], dtype: torch.dtype) -> list[int]:
    """How many elements must follow each tensor for the next one to be aligned."""
    multiple = max(ALIGNMENT // dtype.itemsize, 1)
    return [-size % multiple for size in sizes[:-1]] + [0]


def _joined(parts: Tensors, gaps: Sequence[int]) -> torch.Tensor:
    """Concatenates along the last dim, with `gaps[i]` zeros after part `i`."""
    if not any(gaps):
        return torch.cat(list(parts), -1) if len(parts) > 1 else parts[0].contiguous()
    zeros = {gap: parts[0].new_zeros(*parts[0].shape[:-1], gap) for gap in set(gaps) if gap}
    spaced = ([part, zeros[gap]] if gap else [part] for part, gap in zip(parts, gaps, strict=True))
    return torch.cat(list(chain.from_iterable(spaced)), -1)


def _span(piece: Piece) -> tuple[int, range, int] | None:
    """A piece as one span of each of some equal blocks of the flattened tensor: their count, the span, their size."""
    cut = [d for d, (size, held) in enumerate(zip(piece.within, piece.shape, strict=True)) if held < size]
    if not cut:
        return 1, range(piece.size), piece.size
    if len(cut) > 1 or (period := period_of(piece.within[cut[0]], runs := piece.runs[cut[0]])) is None:
        return None
    inner = math.prod(piece.within[cut[0] + 1 :])
    return (
        math.prod(piece.within) // (period * inner),
        range(runs[0].start * inner, runs[0].stop * inner),
        period * inner,
    )


def _in_order(pieces: Sequence[Piece | None], shape: Shape) -> bool:
    position = 0
    for piece in filter(None, pieces):
        span = _span(piece)
        if span is None or span[0] != 1 or span[1].start != position:
            return False
        position = span[1].stop
    return position == math.prod(shape)


def _blocks(pieces: Sequence[Piece | None]) -> int:
    """The `b` for which rank i's piece is `tensor.view(b, ranks, -1)[:, i]`, or 0 if there is none."""
    spans = [piece and _span(piece) for piece in pieces]
    if not spans[0]:
        return 0
    blocks, width = spans[0][0], len(spans[0][1])
    even = [(blocks, range(i * width, (i + 1) * width), width * len(pieces)) for i in range(len(pieces))]
    return blocks if spans == even else 0
