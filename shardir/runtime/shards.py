"""A tensor as this process holds it: a layout, and a shard for each of its ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from typing import Any

import torch

from shardir.backend.collectives.shards import cut
from shardir.backend.collectives.transfers import reshard
from shardir.comm.world import World
from shardir.dialects.dist.layout import Layout
from shardir.interop.host_tensor import HostTensor, on_device, to_host
from shardir.interop.transfers import sent_to
from shardir.support.caches import shape_cache
from shardir.support.errors import ShardirError

ByRank = Mapping[int, torch.Tensor]

_MAX_BYTES_BY_HOST = 1 << 16


@dataclass(frozen=True, eq=False)
class Shards:
    """A global tensor, as the shard of each of this process's ranks.

    A rank outside the layout's slice of the mesh has `tensor([])`. Methods that communicate are
    collective.
    """

    world: World
    layout: Layout
    tensors: ByRank
    name: str = "a tensor"
    """Names the tensor in the error that ranks get if only some of them read it."""

    def __post_init__(self) -> None:
        if self.world.remote:
            object.__setattr__(self, "tensors", self.world.scatter(self.tensors))

    @staticmethod
    def cut_from(whole: torch.Tensor, world: World, layout: Layout) -> Shards:
        """Returns the shards of a global tensor, which may be views of it."""
        if whole.is_sparse:
            raise ShardirError(
                "a sparse tensor cannot be sharded; for an embedding, pass sparse=False"
            )
        (tensors,) = world.map(partial(_cut, world, for_all_ranks(whole, world), layout))
        return Shards(world, layout, tensors)

    @staticmethod
    def of(
        world: World, layout: Layout, tensors: Iterable[torch.Tensor], name: str = "a tensor"
    ) -> Shards:
        """Returns contiguous shards from one tensor for each of `world.ranks`, in that order."""
        return Shards(world, layout, dict(zip(world.ranks, dense(tensors), strict=True)), name)

    @staticmethod
    def empty(world: World, layout: Layout, dtype: torch.dtype) -> Shards:
        """Returns `tensor([])` on every rank, to keep the place of a value that is yet to come."""
        (tensors,) = world.map(partial(_empty, world, dtype))
        return Shards(world, layout, tensors)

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
        return self.layout.is_replicated

    def lies_beside(self, other: Shards) -> bool:
        """Returns whether both are on the same ranks and device, so that one op can take both."""
        if self.world is other.world and self.layout.mesh is other.layout.mesh:
            return True
        here, there = ((s.layout.mesh, s.world.ranks, s.world.device) for s in (self, other))
        return here == there

    def cast(self, dtype: torch.dtype) -> Shards:
        return self if dtype == self.dtype else self._map(methodcaller("to", dtype))

    def clone(self) -> Shards:
        return self._map(methodcaller("clone", memory_format=torch.contiguous_format))

    @property
    def is_on_host(self) -> bool:
        return self.first.is_cpu or isinstance(self.first, HostTensor)

    def offloaded(self) -> Shards:
        """Returns a copy that rests on the host."""
        return self._map(to_host)

    def contiguous(self) -> Shards:
        return self._map(methodcaller("contiguous"))

    def resharded(self, layout: Layout) -> Shards:
        """Returns the same value in another layout. The shards may be views of these."""
        if layout is self.layout or layout == self.layout:
            return self
        if layout.mesh.process_axes != self.layout.mesh.process_axes:  # no collective leads there
            return replace(Shards.cut_from(self.whole(), self.world, layout), name=self.name)
        move = partial(_reshard, self.world, self.tensors, self.layout, layout)
        if self.layout.contains(layout):
            (moved,) = self.world.map(move)
        else:
            about = f"a reshard of {self.name}"
            with self.world.in_step(about, lambda: {"layouts": (self.layout, layout)}):
                (moved,) = self.world.map(move, communicates=True)
        return Shards(self.world, layout, moved, self.name)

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
            return on_device(self.first)
        with self.world.in_step(f"a read of {self.name}", lambda: {"layout": self.layout}):
            return self.world.whole(self.layout, self.dtype, self.tensors)

    def copy_(self, source: Shards) -> None:
        """Overwrites these shards with `source`, which travels in the narrower of the dtypes."""
        narrow = source.cast(self.dtype) if self.dtype.itemsize < source.dtype.itemsize else source
        update_all("copy_", [self], [narrow.resharded(self.layout)])

    def _map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Shards:
        (tensors,) = self.world.map(partial(_apply, function, self.tensors))
        return Shards(self.world, self.layout, tensors, self.name)


def update_all(
    method: str, targets: Sequence[Shards], operands: Sequence[Shards] | torch.Tensor
) -> None:
    """Calls a method such as `add_` on each target's shards, with its operand's or with a scalar.

    The targets are in one world, and each operand is laid out as its target is.
    """
    if not targets:
        return
    is_scalar = isinstance(operands, torch.Tensor)
    others = [operands] * len(targets) if is_scalar else [each.tensors for each in operands]
    pairs = list(zip((target.tensors for target in targets), others, strict=True))
    targets[0].world.for_each(partial(_update, method, pairs))


def narrow_all(sources: Sequence[Shards], layouts: Sequence[Layout]) -> list[Shards]:
    """Returns each source of one world in another layout, contiguous.

    It is quickest, and does not communicate, if each rank can cut the new shards from its own.
    """
    pairs = list(zip(sources, layouts, strict=True))
    if not pairs or not all(_can_cut(source.layout, layout) for source, layout in pairs):
        return [source.resharded(layout).contiguous() for source, layout in pairs]
    world = sources[0].world
    moves = [(source.tensors, source.layout, layout) for source, layout in pairs]
    narrowed = zip(pairs, world.map(partial(_reshard_each, world, moves)), strict=True)
    return [Shards(world, layout, tensors, source.name) for (source, layout), tensors in narrowed]


def for_all_ranks(whole: torch.Tensor, world: World) -> torch.Tensor:
    """Returns a tensor from which every rank is to take a part, where it reaches them fastest."""
    if not world.remote or whole.layout != torch.strided or 0 in whole.stride():
        return whole
    return sent_to(world.device, whole) if whole.nbytes > _MAX_BYTES_BY_HOST else whole


def dense(shards: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Returns one rank's results as `Shards` need them."""
    return [shard.contiguous() for shard in shards]


@shape_cache
def _can_cut(source: Layout, target: Layout) -> bool:
    return source.mesh.process_axes == target.mesh.process_axes and source.contains(target)


def _cut(world: World, whole: torch.Tensor, layout: Layout, rank: int) -> list[torch.Tensor]:
    return [sent_to(world.device, cut(whole, layout, rank))]


def _empty(world: World, dtype: torch.dtype, rank: int) -> list[torch.Tensor]:
    return [torch.empty(0, dtype=dtype, device=world.device)]


def _reshard(
    world: World, tensors: ByRank, source: Layout, target: Layout, rank: int
) -> list[torch.Tensor]:
    return [reshard(tensors[rank], source, target, world.comm(rank))]


def _reshard_each(
    world: World, moves: Iterable[tuple[ByRank, Layout, Layout]], rank: int
) -> list[torch.Tensor]:
    return dense(_reshard(world, *move, rank)[0] for move in moves)


def _apply(
    function: Callable[[torch.Tensor], torch.Tensor], tensors: ByRank, rank: int
) -> list[torch.Tensor]:
    return [function(tensors[rank])]


def _update(method: str, pairs: Iterable[tuple[ByRank, ByRank | torch.Tensor]], rank: int) -> None:
    for target, other in pairs:
        getattr(target[rank], method)(other if isinstance(other, torch.Tensor) else other[rank])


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
