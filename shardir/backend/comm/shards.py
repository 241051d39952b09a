"""Between global tensors and the shards of ranks."""

from collections.abc import Mapping

import torch

from shardir.backend.comm.regions import Region, region_of
from shardir.caches import shape_cache
from shardir.dialects.dist.layout import Layout, Reduction
from shardir.passes.resharding.pieces import shared

COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def cut(full: torch.Tensor, layout: Layout, rank: int) -> torch.Tensor:
    """A rank's shard, which may be a view. It is `tensor([])` outside the layout's slice of the mesh.

    Of a partial sum, the first rank gets the value and the others zeros.
    """
    region, shape, counts = _locate(layout, rank)
    return region.read(full) if region and counts else full.new_zeros(shape)


def place(full: torch.Tensor, shard: torch.Tensor, layout: Layout, rank: int) -> None:
    """Writes a rank's shard where it belongs."""
    if region := _locate(layout, rank)[0]:
        region.write(full, shard)


def assemble(layout: Layout, shards: Mapping[int, torch.Tensor | None]) -> torch.Tensor:
    """A new global tensor from the shards of all ranks, with partials reduced and the first of each set of copies."""
    terms: dict[tuple[int, ...], torch.Tensor] = {}
    for rank, shard in shards.items():
        coords = layout.mesh.coords(rank)
        if shard is not None and layout.holds(coords) and not any(coords[a.name] for a in layout.replica_axes):
            term = tuple(coords[axis.name] for axis in layout.partial)
            if term not in terms:
                terms[term] = shard.new_empty(layout.shape)
            place(terms[term], shard, layout, rank)
    full, *others = terms.values()
    for other in others:
        COMBINE[layout.reduction](full, other, out=full)
    return full


def identity_of(reduction: Reduction, dtype: torch.dtype) -> float:
    if reduction == "sum" or dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return -torch.inf if reduction == "max" else torch.inf
    return torch.iinfo(dtype).min if reduction == "max" else torch.iinfo(dtype).max


@shape_cache
def _locate(layout: Layout, rank: int) -> tuple[Region | None, tuple[int, ...], bool]:
    """Where the shard lies, its shape, and whether it carries the value rather than a sum's zeros."""
    coords = layout.mesh.coords(rank)
    piece = shared(Layout.replicated(layout.mesh, layout.shape), coords, layout, coords)
    counts = layout.reduction != "sum" or not any(coords[axis.name] for axis in layout.partial)
    return piece and region_of(piece), layout.held_shape(coords), counts
