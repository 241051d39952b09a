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
    """A rank outside the layout's slice of the mesh has `tensor([])`. Methods that communicate are collective."""

    world: World
    layout: Layout
    tensors: Mapping[int, torch.Tensor]
    name: str = "a tensor"
    """For the error that ranks get if only some of them ask for it."""

    @staticmethod
    def cut_from(whole: torch.Tensor, world: World, layout: Layout) -> Shards:
        """The shards may be views of `whole`."""
        return Shards(
            world,
            layout,
            {rank: sent_to(world.device, cut(whole, layout, rank)) for rank in world.ranks},
        )

    @staticmethod
    def of(
        world: World, layout: Layout, tensors: Iterable[torch.Tensor], name: str = "a tensor"
    ) -> Shards:
        """From a tensor for each of the world's ranks."""
        shards = {
            rank: tensor.contiguous() for rank, tensor in zip(world.ranks, tensors, strict=True)
        }
        return Shards(world, layout, shards, name)

    @property
    def first(self) -> torch.Tensor:
        return self.tensors[self.world.ranks[0]]

    @property
    def dtype(self) -> torch.dtype:
        return self.first.dtype

    @property
    def is_replicated(self) -> bool:
        """Whether every rank holds the whole tensor."""
        return not (self.layout.split_axes or self.layout.partial or self.layout.at)

    def lies_beside(self, other: Shards) -> bool:
        """Whether one op can run on both, rank by rank."""
        here, there = ((s.layout.mesh, s.world.ranks, s.world.device) for s in (self, other))
        return here == there

    def cast(self, dtype: torch.dtype) -> Shards:
        return self if dtype == self.dtype else self._map(lambda shard: shard.to(dtype))

    def clone(self) -> Shards:
        return self._map(lambda shard: shard.clone(memory_format=torch.contiguous_format))

    def contiguous(self) -> Shards:
        return self._map(torch.Tensor.contiguous)

    def resharded(self, layout: Layout) -> Shards:
        """The same value in another layout. The shards may be views of these."""
        if layout == self.layout:
            return self

        def move(rank: int) -> torch.Tensor:
            return reshard(self.tensors[rank], self.layout, layout, self.world.comm(rank))

        if self.layout.contains(layout):
            moved = list(map(move, self.world.ranks))
        else:
            with self.world.in_step(
                f"a reshard of {self.name}", lambda: {"layouts": (self.layout, layout)}
            ):
                moved = self.world.run(move)
        return replace(self, layout=layout, tensors=dict(zip(self.world.ranks, moved, strict=True)))

    def reduced(self) -> Shards:
        """With no partial sum left. A scalar goes to every rank, so that one rank alone can print it."""
        layout = self.layout.with_partial(())
        return self.resharded(layout if layout.shape else layout.on(()))

    def whole(self) -> torch.Tensor:
        """The global value. Where that is replicated, it is the first shard itself."""
        if self.is_replicated:
            return self.first
        with self.world.in_step(f"a read of {self.name}", lambda: {"layout": self.layout}):
            return self.world.whole(self.layout, self.dtype, self.tensors)

    def copy_(self, source: Shards) -> None:
        """Sends the narrower of the two dtypes."""
        narrow = source.cast(self.dtype) if self.dtype.itemsize < source.dtype.itemsize else source
        for rank, shard in narrow.resharded(self.layout).tensors.items():
            self.tensors[rank].copy_(shard)

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Shards:
        return replace(
            self, tensors={rank: function(shard) for rank, shard in self.tensors.items()}
        )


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
