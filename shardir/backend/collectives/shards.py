"""Cuts a global tensor into the shards of ranks, and puts one together from them."""

from collections.abc import Mapping

import torch

from shardir.backend.collectives.piece_index import PieceIndex, index_of
from shardir.dialects.dist.layout import Layout, Reduction
from shardir.passes.resharding.pieces import shared
from shardir.support.caches import shape_cache

COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
"""For each reduction, the function that reduces two tensors to one."""


def cut(full: torch.Tensor, layout: Layout, rank: int) -> torch.Tensor:
    """Returns a rank's shard, which may be a view of `full`.

    A rank outside the layout's slice of the mesh gets `tensor([])`. Of a partial sum, the first
    rank gets the value and the others get zeros.
    """
    index, shape, has_value = _locate(layout, rank)
    return index.read(full) if index and has_value else full.new_zeros(shape)


def place(full: torch.Tensor, shard: torch.Tensor, layout: Layout, rank: int) -> None:
    """Writes a rank's shard to its place in the global tensor `full`."""
    if index := _locate(layout, rank)[0]:
        index.write(full, shard)


def assemble(layout: Layout, shards: Mapping[int, torch.Tensor | None]) -> torch.Tensor:
    """Returns a new global tensor, from the shards of all ranks by rank.

    Partial values are reduced. Of shards that are copies of each other, the first is taken.
    """
    terms: dict[tuple[int, ...], torch.Tensor] = {}
    for rank, shard in shards.items():
        coords = layout.mesh.coords(rank)
        if shard is None or not layout.holds(coords):
            continue
        is_copy = any(coords[axis.name] for axis in layout.replica_axes)
        if not is_copy:
            term = tuple(coords[axis.name] for axis in layout.partial)
            if term not in terms:
                terms[term] = shard.new_empty(layout.shape)
            place(terms[term], shard, layout, rank)
    full, *others = terms.values()
    for other in others:
        COMBINE[layout.reduction](full, other, out=full)
    return full


def identity_of(reduction: Reduction, dtype: torch.dtype) -> float:
    """Returns the number that changes nothing in a reduction, as 0 does in a sum."""
    if reduction == "sum" or dtype == torch.bool:
        return reduction == "min"  # false, which is 0, for all but the least of booleans
    if dtype.is_floating_point:
        return -torch.inf if reduction == "max" else torch.inf
    return torch.iinfo(dtype).min if reduction == "max" else torch.iinfo(dtype).max


@shape_cache
def _locate(layout: Layout, rank: int) -> tuple[PieceIndex | None, tuple[int, ...], bool]:
    """Returns where a shard lies, its shape, and whether it has the value and not a sum's zeros."""
    coords = layout.mesh.coords(rank)
    piece = shared(Layout.replicated(layout.mesh, layout.shape), coords, layout, coords)
    has_value = layout.reduction != "sum" or not any(coords[axis.name] for axis in layout.partial)
    return piece and index_of(piece), layout.held_shape(coords), has_value
