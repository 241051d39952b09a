"""A tensor as this process holds it: a layout, and a shard for each of its ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardir.backend.collectives.shards import cut
from shardir.backend.collectives.transfers import reshard
from shardir.comm.world import World
from shardir.dialects.dist.layout import Layout
from shardir.interop.transfers import sent_to


@dataclass(frozen=True, eq=False)
class Shards:
    """A global tensor, as the shard of each of this process's ranks.

    A rank outside the layout's slice of the mesh has `tensor([])`. Methods that communicate are
    collective.
    """

    world: World
    layout: Layout
    tensors: Mapping[int, torch.Tensor]
    name: str = "a tensor"
    """Names the tensor in the error that ranks get if only some of them read it."""

    @staticmethod
    def cut_from(whole: torch.Tensor, world: World, layout: Layout) -> Shards:
        """Returns the shards of a global tensor, which may be views of it."""
        tensors = {rank: sent_to(world.device, cut(whole, layout, rank)) for rank in world.ranks}
        return Shards(world, layout, tensors)

    @staticmethod
    def of(
        world: World, layout: Layout, tensors: Iterable[torch.Tensor], name: str = "a tensor"
    ) -> Shards:
        """Returns contiguous shards from one tensor for each of `world.ranks`, in that order."""
        by_rank = zip(world.ranks, tensors, strict=True)
        return Shards(world, layout, {rank: tensor.contiguous() for rank, tensor in by_rank}, name)

    @property
    def first(self) -> torch.Tensor:
        """The shard of this process's first rank."""
        return self.tensors[self.world.ranks[0]]

    @property
    def dtype(self) -> torch.dtype:
        return self.first.dtype

    @property
    def is_replicated(self) -> bool:
        """Whether every rank holds the whole tensor."""
        return not (self.layout.split_axes or self.layout.partial or self.layout.at)

    def lies_beside(self, other: Shards) -> bool:
        """Returns whether both are on the same ranks and device, so that one op can take both."""
        if self.world is other.world and self.layout.mesh is other.layout.mesh:
            return True
        here, there = ((s.layout.mesh, s.world.ranks, s.world.device) for s in (self, other))
        return here == there

    def cast(self, dtype: torch.dtype) -> Shards:
        return self if dtype == self.dtype else self._map(lambda shard: shard.to(dtype))

    def clone(self) -> Shards:
        return self._map(lambda shard: shard.clone(memory_format=torch.contiguous_format))

    def contiguous(self) -> Shards:
        return self._map(torch.Tensor.contiguous)

    def resharded(self, layout: Layout) -> Shards:
        """Returns the same value in another layout. The shards may be views of these."""
        if layout is self.layout or layout == self.layout:
            return self
        if layout.mesh.process_axes != self.layout.mesh.process_axes:  # no collective leads there
            return replace(Shards.cut_from(self.whole(), self.world, layout), name=self.name)

        def move(rank: int) -> torch.Tensor:
            return reshard(self.tensors[rank], self.layout, layout, self.world.comm(rank))

        if self.layout.contains(layout):
            moved = list(map(move, self.world.ranks))
        else:
            about = f"a reshard of {self.name}"
            with self.world.in_step(about, lambda: {"layouts": (self.layout, layout)}):
                moved = self.world.run(move)
        return Shards(
            self.world, layout, dict(zip(self.world.ranks, moved, strict=True)), self.name
        )

    def reduced(self) -> Shards:
        """Returns the value with no partial sum left.

        A scalar goes to every rank, so that one rank alone can print it.
        """
        if self.layout.shape and not self.layout.partial:
            return self
        layout = self.layout.with_partial(())
        return self.resharded(layout if layout.shape else layout.on(()))

    def whole(self) -> torch.Tensor:
        """Returns the global value. On a rank that holds all of it, that may be its own shard."""
        if self.is_replicated:
            return self.first
        with self.world.in_step(f"a read of {self.name}", lambda: {"layout": self.layout}):
            return self.world.whole(self.layout, self.dtype, self.tensors)

    def copy_(self, source: Shards) -> None:
        """Overwrites these shards with `source`, which travels in the narrower of the dtypes."""
        narrow = source.cast(self.dtype) if self.dtype.itemsize < source.dtype.itemsize else source
        for rank, shard in narrow.resharded(self.layout).tensors.items():
            self.tensors[rank].copy_(shard)

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Shards:
        tensors = {rank: function(shard) for rank, shard in self.tensors.items()}
        return Shards(self.world, self.layout, tensors, self.name)


class ShardedTensor(torch.Tensor):
    """A tensor of the global shape that is backed by shards, as far as a program needs to know.

    The one subclass is the live tensor of `shardir.eager`.
    """

    def full_tensor(self) -> torch.Tensor:
        """Returns a copy of the global value, as an ordinary tensor. Collective."""
        raise NotImplementedError

    def _shards_in(self, layout: Layout, world: World) -> Shards:
        raise NotImplementedError


def shards_in(tensor: Any, layout: Layout, world: World) -> Shards:
    """Returns any tensor in `layout`. The shards may be its own. Collective if it is sharded."""
    if isinstance(tensor, ShardedTensor):
        return tensor._shards_in(layout, world)
    return Shards.cut_from(tensor.detach().resolve_conj(), world, layout)
