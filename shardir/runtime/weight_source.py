"""Whole tensors from the caller. Rank 0's count: they reach the others one at a time, so replicas cannot differ."""

import hashlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.collectives import shards
from shardir.comm.agreement import gather
from shardir.comm.world import World
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import GivenOp
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import body_ops
from shardir.frontend.tracing.lazy import is_lazy, materialize
from shardir.frontend.tracing.unread import Unread, as_unread, comes_from_files
from shardir.runtime.sharded_state import ShardedState, Variable, listed, match_names, window
from shardir.runtime.shards import ShardedTensor
from shardir.support.errors import ShardirError


class WeightSource:
    """The tensors that rank 0 has for some `values`. Making it checks them, and like all its methods is collective."""

    def __init__(
        self,
        world: World,
        values: Sequence[Variable],
        tensors: Any,
        source: str,
        strict: bool = True,
    ) -> None:
        self._world = world
        self._values = {value.name: value for value in values}
        self._tensors: dict[str, torch.Tensor] = {}
        self._buffers: dict[int, torch.Tensor] = {}
        holds_live = isinstance(tensors, Mapping) and any(
            isinstance(x, ShardedTensor) for x in tensors.values()
        )
        # Reading a live tensor is collective, so then every rank goes through the same motions.
        takes = world.all_gather_object(holds_live)[0] or 0 in world.ranks
        self._unread = _unread_everywhere(world, tensors)
        self._dtypes = gather(
            world.all_gather_object, lambda: self._take(tensors, source, strict) if takes else {}
        )[0]
        self.on_meta = [name for name, dtype in self._dtypes.items() if dtype is None]

    def __contains__(self, name: str) -> bool:
        return self._dtypes.get(name) is not None

    def whole(self, name: str) -> torch.Tensor:
        if isinstance(tensor := self._tensors.get(name), ShardedTensor):
            return tensor.full_tensor()
        if 0 in self._world.ranks:
            own = materialize([self._tensors[name]])[0].detach()
            return (
                own
                if self._world.simulated
                else self._world.broadcast(own.to(self._world.device).contiguous())
            )
        return self._world.broadcast(
            torch.empty(
                self._values[name].shape, dtype=self._dtypes[name], device=self._world.device
            )
        )

    def is_sliceable(self, name: str) -> bool:
        """Whether every rank can read its own part of a tensor from a file."""
        return name in self._unread

    def read_shard(self, name: str, layout: Layout, rank: int) -> torch.Tensor:
        """Returns a rank's part of a sliceable tensor, on the host. The rank's next read overwrites it."""
        unread = self._unread[name]
        coords = layout.mesh.coords(rank)
        if layout.partial or not layout.holds(coords):
            return shards.cut(unread.full_tensor(), layout, rank)
        shard = self._staged(rank, layout.local_shape(coords), unread.dtype)
        unread.fill_blocks(
            [
                (box.offsets, window(shard, box.local_offsets, box.sizes))
                for box in layout.boxes(coords)
            ]
        )
        return shard

    def assign(self, state: ShardedState, but: Collection[str] = ()) -> None:
        for name, value in self._values.items():
            if name in self and name not in but:
                state.assign(value, self.whole(name))

    def _staged(self, rank: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """One buffer serves all reads. Many, freed between the shards, would leave holes in the process's heap."""
        size = math.prod(shape) * dtype.itemsize
        if rank not in self._buffers or len(self._buffers[rank]) < size:
            self._buffers[rank] = torch.empty(size, dtype=torch.uint8, device="cpu")
        return self._buffers[rank][:size].view(dtype).view(shape)

    def _take(self, tensors: Any, source: str, strict: bool) -> dict[str, torch.dtype | None]:
        if not isinstance(tensors, Mapping):
            raise ShardirError(
                f"{source} must map names to tensors, but is a {type(tensors).__name__}"
            )
        if odd := [name for name, tensor in tensors.items() if not _is_dense(tensor)]:
            raise ShardirError(
                f"{source} must hold plain dense tensors, but {listed(odd)} is not one"
            )
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        pairs = match_names(
            [*self._values.values()],
            shapes,
            source,
            lambda _, a, b: _same(tensors[a], tensors[b]),
            strict,
        )
        self._tensors = {value.name: tensors[name] for value, name in pairs}
        return {
            name: x.dtype if has_data(x) or comes_from_files(x) else None
            for name, x in self._tensors.items()
        }


def _unread_everywhere(world: World, tensors: Any) -> dict[str, Unread]:
    """Returns the tensors that are still in files, unless a rank has other files than rank 0. Collective."""
    found = (
        {name: as_unread(tensor) for name, tensor in tensors.items()}
        if isinstance(tensors, Mapping)
        else {}
    )
    unread = {name: tensor for name, tensor in found.items() if tensor is not None}
    identities = repr([(name, tensor.identity()) for name, tensor in unread.items()])
    return (
        unread
        if len(set(world.all_gather_object(hashlib.blake2b(identities.encode()).digest()))) == 1
        else {}
    )


def given_names(module: ModuleOp) -> list[str]:
    return list(dict.fromkeys(op.symbol for op in body_ops(module) if isinstance(op, GivenOp)))


def require_given(names: Sequence[str], supply: WeightSource) -> None:
    if on_meta := [name for name in names if name in supply.on_meta]:
        raise ShardirError(
            f"{listed(on_meta)} is on the meta device, with no recorded initializer. Build the model under "
            "shardir.lazy_init(), or with real weights"
        )
    if missing := [name for name in names if name not in supply]:
        raise ShardirError(
            f"the program has no initializer for {listed(missing)}; pass state=model.state_dict()"
        )


def cut_given(
    module: ModuleOp, supply: WeightSource, world: World
) -> dict[int, Callable[[str, Layout], torch.Tensor]]:
    """Each local rank's `Env.given`. The cuts are made beforehand, since not every rank asks for every tensor."""
    wanted: dict[str, list[Layout]] = {}
    for op in body_ops(module):
        if isinstance(op, GivenOp) and not supply.is_sliceable(op.symbol):
            wanted.setdefault(op.symbol, []).append(layout_of(op.results[0]))
    cuts: dict[tuple[int, str, Layout], list[torch.Tensor]] = {}
    for name, layouts in wanted.items():
        whole = supply.whole(name)
        for rank, layout in ((rank, layout) for rank in world.ranks for layout in layouts):
            part = shards.cut(whole, layout, rank)
            keeps_whole_alive = not world.simulated and part.numel() < whole.numel()
            cuts.setdefault((rank, name, layout), []).append(
                part.clone() if keeps_whole_alive else part
            )

    def given(rank: int, name: str, layout: Layout) -> torch.Tensor:
        return (
            supply.read_shard(name, layout, rank)
            if supply.is_sliceable(name)
            else cuts[rank, name, layout].pop()
        )

    return {rank: partial(given, rank) for rank in world.ranks}


def slots_of(optimizer: torch.optim.Optimizer, module: ModuleOp) -> dict[str, torch.Tensor]:
    """The state that an optimizer has already built up, under the program's names."""
    names, slots = convention_of(module).groups, {}
    if any(optimizer.state.values()) and [*map(len, names)] != [
        len(g["params"]) for g in optimizer.param_groups
    ]:
        raise ShardirError(
            "the optimizer has state, but its groups are not those that the program was exported with"
        )
    for group, group_names in zip(optimizer.param_groups, names, strict=False):
        for parameter, name in zip(group["params"], group_names, strict=False):
            own = {
                key: value
                for key, value in optimizer.state.get(parameter, {}).items()
                if value is not None
            }
            # SGD counts no steps, and only needs to know that its buffer has begun.
            slots |= {
                f"{name}.{key}": torch.as_tensor(value)
                for key, value in ({"step": 1} | own).items()
                if own
            }
    return slots


def has_data(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or is_lazy(tensor))


def _is_dense(tensor: Any) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and not hasattr(tensor, "placements")
    )


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if isinstance(first, ShardedTensor) or isinstance(second, ShardedTensor):
        return torch.equal(first, second)
    return (
        not (has_data(first) and has_data(second))
        or first.is_set_to(second)
        or torch.equal(first.to(second), second)
    )
