"""Heads that a library computes in chunks to bound its memory, as TRL does.

A trace records such a head in one piece, and asks the compiler for tiles in place of the chunks.
"""

import math
from collections.abc import Generator
from contextlib import contextmanager

import torch

from shardir.frontend.tracing.sources import Origins
from shardir.interop.private import tracing as internals

TILE_LOGITS = 1 << 25
"""The most logits in a tile. With their results, they take about as much as TRL's own buffer."""
_NARROWING = 4
"""A trained head's tile may have as many logits as its weight has numbers, divided by this.

Each tile adds to the whole gradient of the weight, which smaller tiles would not repay.
"""


class TiledHeads:
    """Fills `counts` with the number of tiles that one device would need, by the head's module."""

    def __init__(self, origins: Origins, counts: dict[str, int]) -> None:
        self._origins = origins
        self._counts = counts

    @contextmanager
    def computing(self, hidden: torch.Tensor, weight: torch.Tensor) -> Generator[None]:
        """Counts the block's ops, which make and read `hidden @ weight.T`, as the head's own."""
        name = self._module_of(weight)
        if (count := _count_for(hidden.shape[0], weight)) > self._counts.get(name, 1):
            self._counts[name] = count
        with self._origins.inside(name):
            yield

    def _module_of(self, weight: torch.Tensor) -> str:
        """Returns the last module with this weight, since a tied embedding comes before
        its head.
        """
        owners = [
            name
            for module, name in self._origins.names.items()
            if internals.tables_of(module)[0].get("weight") is weight
        ]
        return owners[-1] if owners else self._origins.module


def _count_for(rows: int, weight: torch.Tensor) -> int:
    """Returns the number of tiles for this many rows, which is a power of two.

    With symbolic rows each comparison is a guard, so twice the rows get a new program.
    """
    most_logits = max(TILE_LOGITS, weight.numel() // _NARROWING if weight.requires_grad else 0)
    most_rows = math.ceil(most_logits / weight.shape[0])
    count = 1
    while rows > count * most_rows:
        count *= 2
    return count
