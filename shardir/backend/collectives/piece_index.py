"""Reads and writes a piece of a tensor, through views where the piece is regular."""

from __future__ import annotations

import itertools

import torch

from shardir.passes.resharding.pieces import Piece, Runs
from shardir.support.caches import shape_cache

Index = slice | list[int]


class PieceIndex:
    """The index that selects a `Piece` from a tensor, worked out once.

    Evenly spaced runs become a slice of the unflattened dim: positions 0, 1, 4 and 5 of 8 are
    `x.view(2, 4)[:, 0:2]`. Other runs become a list of positions, and reading those copies.
    """

    def __init__(self, piece: Piece) -> None:
        self.within = piece.within
        self.shape = piece.shape
        self.size = piece.size
        self.is_all = piece.shape == piece.within
        dims = zip(piece.within, piece.runs, strict=True)
        factors = [factor for size, runs in dims for factor in _factors(size, runs)]
        self._unflattened = tuple(size for size, _ in factors)
        self._indices = [index for _, index in factors]
        self._selected = tuple(_length(size, index) for size, index in factors)
        self._keys: dict[torch.device, tuple[slice | torch.Tensor, ...]] = {}

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the piece, which may be a view of `tensor`."""
        if self.is_all:
            return tensor
        if self._unflattened == self.within:
            return tensor[self._key(tensor.device)]
        return tensor.view(self._unflattened)[self._key(tensor.device)].reshape(self.shape)

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Overwrites the piece with `values`, which has its elements in any shape."""
        tensor.view(self._unflattened)[self._key(tensor.device)] = values.reshape(self._selected)

    def _key(self, device: torch.device) -> tuple[slice | torch.Tensor, ...]:
        if device not in self._keys:
            self._keys[device] = self._make_key(device)
        return self._keys[device]

    def _make_key(self, device: torch.device) -> tuple[slice | torch.Tensor, ...]:
        key = [i if isinstance(i, slice) else torch.tensor(i, device=device) for i in self._indices]
        lists = [index for index in self._indices if isinstance(index, list)]
        if len(lists) <= 1:
            return tuple(key)
        # Torch would pair several lists up, where all their combinations are wanted.
        dims = zip(self._unflattened, key, strict=True)
        positions = [torch.arange(size, device=device)[index] for size, index in dims]
        return tuple(torch.meshgrid(positions, indexing="ij"))


@shape_cache
def index_of(piece: Piece) -> PieceIndex:
    return PieceIndex(piece)


def period_of(size: int, runs: Runs) -> int | None:
    """Returns the length of a dim's equal blocks, if each has one run, at the same place in all."""
    period = size // len(runs)
    first = runs[0]
    if period * len(runs) != size or first.stop > period:
        return None
    expected = (range(first.start + i * period, first.stop + i * period) for i in range(len(runs)))
    return period if runs == tuple(expected) else None


def _factors(size: int, runs: Runs) -> list[tuple[int, Index]]:
    """Returns the dims that one dim is unflattened to, each with its size and its index."""
    if (period := period_of(size, runs)) is None:
        return [(size, list(itertools.chain.from_iterable(runs)))]
    inner = (period, slice(runs[0].start, runs[0].stop))
    return [inner] if period == size else [(len(runs), slice(None)), inner]


def _length(size: int, index: Index) -> int:
    return len(range(size)[index] if isinstance(index, slice) else index)
