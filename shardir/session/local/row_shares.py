"""Moving between a tensor of the global batch and one rank's own rows of it, under `local=True`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from shardir.comm.world import World
from shardir.dialects.dist.axes import AxisRole
from shardir.dialects.dist.dims import Factor, whole
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.mesh import Mesh, grid, position_along
from shardir.eager.live.tensor import LiveTensor, as_tensor, ref_of
from shardir.interop.private.tensor_meta import Meta
from shardir.runtime.shards import Shards, shards_in
from shardir.session.autograd.deferred import DeferredOutput
from shardir.session.local.padding import padded


@dataclass(frozen=True)
class RowShares:
    """Where a global tensor has the ranks' rows: `dim` is seen as `outer x rows x the rest`."""

    world: World
    mesh: Mesh
    counts: Sequence[int]
    """The number of rows of each `dp` coordinate."""
    shape: Sequence[int]
    dim: int
    outer: int
    lengths: Mapping[int, int]
    """This rank's own size in each dim that was padded."""

    def own(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a copy of this rank's rows. Collective, now or when it is first read."""
        if not isinstance(tensor, LiveTensor):
            return self._cut_from_whole(tensor)
        if not self._is_chunked:
            return self._cut_from_whole(tensor.full_tensor())
        ref = ref_of(tensor)
        if ref.storage.best.layout.contains(self._layout) and not ref.views:
            return self._cut_from_shards(tensor)
        shape = [self.lengths.get(dim, size) for dim, size in enumerate(self._padded_shape)]
        meta = Meta.dense(tuple(shape), tensor.dtype)
        return DeferredOutput.of(
            partial(self._cut_from_shards, tensor.detach()), meta, self.world.device
        )

    def joined(self, own: torch.Tensor, fill: float = 0) -> torch.Tensor:
        """Returns the global tensor whose rows on this rank are `own`. Collective."""
        rows = padded(own, self._padded_shape, fill).to(self.world.device)
        if self._is_chunked:
            return as_tensor(Shards.of(self.world, self._layout, [rows]))
        only_own = rows.new_zeros(self.shape)
        self._rows_in(only_own).copy_(rows.view(self._rows_in(only_own).shape))
        summed = summed_over_ranks(only_own, self.world, self.mesh)
        return as_tensor(summed.resharded(self._layout).clone())

    @property
    def _position(self) -> int:
        """This rank's `dp` coordinate."""
        coords = self.mesh.coords(self.world.ranks[0])
        return position_along(self.mesh.axes_for(AxisRole.DATA), coords)

    @property
    def _factors(self) -> tuple[Factor, Factor, Factor]:
        total = sum(self.counts)
        inner = self.shape[self.dim] // (self.outer * total)
        return Factor(self.outer), Factor(total, self.mesh.axes_for(AxisRole.DATA)), Factor(inner)

    @property
    def _is_chunked(self) -> bool:
        """Whether the ranks have just the rows that `_layout` gives them, so that none move."""
        rows = self._factors[1]
        return [rows.local_size(coords) for coords in grid(rows.axes)] == list(self.counts)

    @property
    def _layout(self) -> Layout:
        dims = (
            self._factors if dim == self.dim else whole(size) for dim, size in enumerate(self.shape)
        )
        return Layout.of(self.mesh, dims)

    @property
    def _padded_shape(self) -> list[int]:
        own = math.prod([self.outer, self.counts[self._position], self._factors[2].size])
        return [own if dim == self.dim else size for dim, size in enumerate(self.shape)]

    def _rows_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a view of this rank's rows, with `dim` unfolded into its three factors."""
        unfolded = tensor.unflatten(self.dim, [factor.size for factor in self._factors])
        start = sum(self.counts[: self._position])
        return unfolded.narrow(self.dim + 1, start, self.counts[self._position])

    def _cut_from_whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._unpadded(self._rows_in(tensor).flatten(self.dim, self.dim + 2))

    def _cut_from_shards(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._unpadded(shards_in(tensor, self._layout, self.world).first)

    def _unpadded(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns a copy, since the loop may write to it while a paused program reads `rows`."""
        kept = tuple(slice(self.lengths.get(dim)) for dim in range(rows.ndim))
        return rows[kept].clone(memory_format=torch.contiguous_format)


def summed_over_ranks(term: torch.Tensor, world: World, mesh: Mesh) -> Shards:
    """Returns the sum of each `dp` coordinate's `term`. Collective."""
    axes = (axis for axis in mesh.axes_for(AxisRole.DATA) if axis.size > 1)
    layout = Layout.replicated(mesh, term.shape).with_partial(axes)
    return Shards.of(world, layout, [term], "the ranks' own values").reduced()
