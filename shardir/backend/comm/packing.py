"""The flat buffers of collectives: for each rank of a group in turn, its piece of each tensor."""

import math
from collections.abc import Sequence

import torch

from shardir.backend.comm.regions import period_of, region_of
from shardir.dialects.dist.layout import Shape
from shardir.passes.resharding.pieces import Piece

Tensors = Sequence[torch.Tensor]


class Packing:
    """Built from each tensor's shape and its piece for each rank."""

    def __init__(self, shapes: Sequence[Shape], pieces: Sequence[Sequence[Piece | None]]) -> None:
        self.shapes, self.count = list(shapes), len(pieces[0])
        self.sizes = [sum(piece.size for piece in column if piece) for column in zip(*pieces, strict=True)]
        self.total = sum(self.sizes)
        self.is_flat = len(pieces) == 1 and _in_order(pieces[0], shapes[0])
        """Whether the one tensor, if contiguous, already is the buffer."""
        self._blocks = [_blocks(row) for row in pieces]
        self._is_even = all(self._blocks)
        self._widths = [math.prod(shape) // self.count for shape in shapes]
        columns = () if self._is_even else zip(*pieces, strict=True)
        self._parts = [(i, region_of(piece)) for column in columns for i, piece in enumerate(column) if piece]

    def pack(self, tensors: Tensors) -> torch.Tensor:
        if self.is_flat:
            return tensors[0].contiguous().view(-1)
        if self._is_even:
            rows = [self._rows(tensor, blocks) for tensor, blocks in zip(tensors, self._blocks, strict=True)]
            return (torch.cat(rows, 1) if len(rows) > 1 else rows[0]).contiguous().view(-1)
        parts = [region.read(tensors[i]).reshape(-1) for i, region in self._parts]
        return torch.cat(parts) if parts else tensors[0].new_empty(0)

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
        return (tensor if blocks == 1 else tensor.reshape(blocks, self.count, -1).transpose(0, 1)).reshape(
            self.count, -1
        )


def concatenate(tensors: Tensors) -> torch.Tensor:
    """Whole tensors as one flat buffer. One contiguous tensor is not copied."""
    return (
        torch.cat([tensor.reshape(-1) for tensor in tensors]) if len(tensors) > 1 else tensors[0].contiguous().view(-1)
    )


def carve(buffer: torch.Tensor, shapes: Sequence[Shape]) -> list[torch.Tensor]:
    """The inverse of `concatenate`, as views."""
    if len(shapes) == 1:
        return [buffer.view(shapes[0])]
    parts = buffer.split_with_sizes([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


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
