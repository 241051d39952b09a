"""Reading and writing a piece of a tensor, by views where the piece is regular."""

from __future__ import annotations

import itertools

import torch

from shardir.caches import shape_cache
from shardir.passes.resharding.pieces import Piece, Runs

Index = slice | list[int]


class Region:
    """A piece, ready to index with. Evenly spaced runs are a slice of the unflattened dim; others are listed."""

    def __init__(self, piece: Piece) -> None:
        self.within, self.shape, self.size = piece.within, piece.shape, piece.size
        self.is_all = piece.shape == piece.within
        factors = [
            factor for size, runs in zip(piece.within, piece.runs, strict=True) for factor in _factors(size, runs)
        ]
        self._unflattened = tuple(size for size, _ in factors)
        self._indices = [index for _, index in factors]
        self._selected = tuple(len(range(size)[i] if isinstance(i, slice) else i) for size, i in factors)
        self._keys: dict[torch.device, tuple[slice | torch.Tensor, ...]] = {}

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """The piece, which may be a view."""
        if self.is_all:
            return tensor
        if self._unflattened == self.within:
            return tensor[self._key(tensor.device)]
        return tensor.view(self._unflattened)[self._key(tensor.device)].reshape(self.shape)

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """`values` has the piece's elements, in any shape."""
        tensor.view(self._unflattened)[self._key(tensor.device)] = values.reshape(self._selected)

    def _key(self, device: torch.device) -> tuple[slice | torch.Tensor, ...]:
        if device not in self._keys:
            key = [i if isinstance(i, slice) else torch.tensor(i, device=device) for i in self._indices]
            if sum(isinstance(index, list) for index in self._indices) > 1:  # several lists would pair up
                every = [torch.arange(size, device=device)[i] for size, i in zip(self._unflattened, key, strict=True)]
                key = list(torch.meshgrid(every, indexing="ij"))
            self._keys[device] = tuple(key)
        return self._keys[device]


@shape_cache
def region_of(piece: Piece) -> Region:
    return Region(piece)


def period_of(size: int, runs: Runs) -> int | None:
    """The length of the blocks of a dim, if the runs lie at one place in every block."""
    period, first = size // len(runs), runs[0]
    expected = (range(first.start + i * period, first.stop + i * period) for i in range(len(runs)))
    return period if period * len(runs) == size and first.stop <= period and runs == tuple(expected) else None


def _factors(size: int, runs: Runs) -> list[tuple[int, Index]]:
    if (period := period_of(size, runs)) is None:
        return [(size, list(itertools.chain.from_iterable(runs)))]
    inner = (period, slice(runs[0].start, runs[0].stop))
    return [inner] if period == size else [(len(runs), slice(None)), inner]
