"""Bringing the caller's whole tensors to the ranks that shard them.

Only rank 0's values count. They reach the other ranks one tensor at a time, so replicas cannot
differ. Tensors that are still in files are the exception: each rank reads its own part.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.collectives import shards
from shardir.comm.agreement import gather
from shardir.comm.world import World
from shardir.dialects.blocks.repetition import state_accesses, states_named_by
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import GivenOp
from shardir.dialects.dist.types import layout_of
from shardir.frontend.tracing.lazy import is_lazy, materialize
from shardir.frontend.tracing.recorder import Traced, value_of
from shardir.frontend.tracing.tape import evaluate
from shardir.frontend.tracing.unread import Unread, as_unread, comes_from_files, quantized_together
from shardir.runtime.sharded_state import (
    ShardedState,
    Variable,
    listed,
    match_names,
    require_packed_alike,
    window,
)
from shardir.runtime.shards import ShardedTensor, for_all_ranks
from shardir.support.errors import ShardirError

Cuts = dict[tuple[str, Layout], list[torch.Tensor]]
"""The shards that one rank's @startup has yet to take, by name and layout."""


class WeightSource:
    """Supplies every rank with the tensors that rank 0 has for some variables.

    Making it checks their names and shapes. That and `whole` are collective.
    """

    def __init__(
        self,
        world: World,
        values: Sequence[Variable],
        tensors: Any,
        source: str,
        strict: bool = True,
        vet: Callable[[Mapping[str, torch.Tensor], str], None] = lambda *_: None,
    ) -> None:
        """`source` names `tensors` in errors. `strict` refuses missing and unexpected names.

        `vet` gets the tensors that match, by the variables' names, and may refuse them.
        """
        self._vet = vet
        self._world = world
        self._values = {value.name: value for value in values}
        self._tensors: dict[str, torch.Tensor] = {}
        self._buffers: dict[int, torch.Tensor] = {}
        given = tensors.values() if isinstance(tensors, Mapping) else ()
        holds_live = any(isinstance(tensor, ShardedTensor) for tensor in given)
        # Reading a live tensor is collective, so then every rank goes through the same motions.
        takes = world.all_gather_object(holds_live)[0] or 0 in world.ranks
        self._together: dict[str, list[str]] = {}
        """For each lazy part of a quantized weight, the names of all its parts."""
        self._ready: dict[str, torch.Tensor] = {}
        """The parts that have been computed, and not yet asked for."""
        self._unread = _unread_everywhere(world, tensors)

        def take() -> dict[str, torch.dtype | None]:
            return self._take(tensors, source, strict) if takes else {}

        self._dtypes = gather(world.all_gather_object, take)[0]
        self.on_meta = [name for name, dtype in self._dtypes.items() if dtype is None]

    def __contains__(self, name: str) -> bool:
        return self._dtypes.get(name) is not None

    def whole(self, name: str) -> torch.Tensor:
        """Returns rank 0's tensor, on every rank."""
        world = self._world
        tensor = self._tensors.get(name)
        if isinstance(tensor, ShardedTensor):
            return tensor.full_tensor()
        if 0 not in world.ranks:
            shape = self._values[name].shape
            return world.broadcast(
                torch.empty(shape, dtype=self._dtypes[name], device=world.device)
            )
        own = self._computed(name).detach()
        return own if world.runs_all_ranks else world.broadcast(own.to(world.device).contiguous())

    def is_sliceable(self, name: str) -> bool:
        """Returns whether every rank can read its own part of a tensor from a file."""
        return name in self._unread

    def read_shard(self, name: str, layout: Layout, rank: int) -> torch.Tensor:
        """Returns a rank's part of a sliceable tensor, on the host.

        The rank's next read overwrites it.
        """
        unread = self._unread[name]
        coords = layout.mesh.coords(rank)
        if layout.partial or not layout.holds(coords):
            return shards.cut(unread.full_tensor(), layout, rank)
        shard = self._staged(rank, layout.local_shape(coords), unread.dtype)
        boxes = layout.boxes(coords)
        blocks = [(box.offsets, window(shard, box.local_offsets, box.sizes)) for box in boxes]
        unread.fill_blocks(blocks)
        return shard

    def assign(self, state: ShardedState, but: Collection[str] = ()) -> None:
        """Copies each tensor into the state, except those named in `but`. Collective."""
        for name, value in self._values.items():
            if name in self and name not in but:
                state.assign(value, self.whole(name))

    def _computed(self, name: str) -> torch.Tensor:
        """Returns one of rank 0's tensors, which is computed if it is lazy.

        A weight is read and quantized once for all its parts, on the device, as a plain load does.
        """
        if name in self._together and name not in self._ready:
            names = self._together[name]
            values = [value_of(cast(Traced, self._tensors[each])) for each in names]
            self._ready |= zip(names, evaluate(values, device=self._world.device), strict=True)
        return (
            self._ready.pop(name) if name in self._ready else materialize([self._tensors[name]])[0]
        )

    def _staged(self, rank: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Returns a host tensor to read a shard into.

        One buffer serves all of a rank's reads. Many, freed between the shards, would leave holes
        in the process's heap.
        """
        size = math.prod(shape) * dtype.itemsize
        rank = 0 if rank in self._world.remote else rank  # a worker's is sent before the next read
        if rank not in self._buffers or len(self._buffers[rank]) < size:
            self._buffers[rank] = torch.empty(size, dtype=torch.uint8, device="cpu")
        return self._buffers[rank][:size].view(dtype).view(shape)

    def _take(self, tensors: Any, source: str, strict: bool) -> dict[str, torch.dtype | None]:
        """Checks and keeps the tensors. Returns their dtypes, with None for one without values."""
        if not isinstance(tensors, Mapping):
            raise ShardirError(
                f"{source} must map names to tensors, but is a {type(tensors).__name__}"
            )
        if odd := [name for name, tensor in tensors.items() if not _is_dense(tensor)]:
            raise ShardirError(
                f"{source} must hold plain dense tensors, but {listed(odd)} is not one"
            )
        shapes = {name: tensor.shape for name, tensor in tensors.items()}

        def are_same(_: Variable, first: str, second: str) -> bool:
            return _same(tensors[first], tensors[second])

        pairs = match_names([*self._values.values()], shapes, source, are_same, strict)
        self._tensors = {value.name: tensors[name] for value, name in pairs}
        for value, name in pairs:
            require_packed_alike(value, tensors[name].dtype, source)
        self._vet({name: x for name, x in self._tensors.items() if has_data(x)}, source)
        groups = quantized_together(self._tensors)
        self._together = {name: names for names in groups for name in names}
        return {
            name: x.dtype if has_data(x) or comes_from_files(x) else None
            for name, x in self._tensors.items()
        }


def _unread_everywhere(world: World, tensors: Any) -> dict[str, Unread]:
    """Returns the tensors that are still in files, if all ranks have the same. Collective."""
    items = tensors.items() if isinstance(tensors, Mapping) else ()
    found = {name: as_unread(tensor) for name, tensor in items}
    unread = {name: tensor for name, tensor in found.items() if tensor is not None}
    identities = repr([(name, tensor.identity()) for name, tensor in unread.items()])
    digests = world.all_gather_object(hashlib.blake2b(identities.encode()).digest())
    return unread if len(set(digests)) == 1 else {}


def given_names(module: ModuleOp) -> list[str]:
    """Returns the states that have no initializer, so that the caller must give their values."""
    return states_named_by(module, GivenOp)


def require_given(names: Sequence[str], supply: WeightSource) -> None:
    """Raises if `supply` has no values for one of `names`."""
    if on_meta := [name for name in names if name in supply.on_meta]:
        raise ShardirError(
            f"{listed(on_meta)} is on the meta device, with no recorded initializer. Build the "
            "model under shardir.lazy_init(), or with real weights"
        )
    if missing := [name for name in names if name not in supply]:
        raise ShardirError(
            f"the program has no initializer for {listed(missing)}; pass state=model.state_dict()"
        )


def cut_given(
    module: ModuleOp, supply: WeightSource, world: World
) -> dict[int, Callable[[str, Layout], torch.Tensor]]:
    """Returns each local rank's `Env.given`, from which @startup takes its shards.

    Collective. The cuts are made beforehand, since not every rank asks for every tensor.
    """
    wanted: dict[str, list[Layout]] = {}
    for op, name in state_accesses(module):
        if isinstance(op, GivenOp):
            wanted.setdefault(name, []).append(layout_of(op.results[0]))
    (cuts,) = world.map(_no_cuts)
    for name, layouts in wanted.items():
        if not supply.is_sliceable(name):
            whole = for_all_ranks(supply.whole(name), world)
            shares_whole = world.runs_all_ranks and not world.remote
            world.for_each(partial(_add_cuts, cuts, name, layouts, whole, shares_whole))
        elif world.remote:
            _send_slices(supply, world, cuts, name, layouts)

    def given(rank: int, name: str, layout: Layout) -> torch.Tensor:
        if supply.is_sliceable(name):
            return supply.read_shard(name, layout, rank)
        return _take_cut(cuts, rank, name, layout)

    return {
        rank: partial(_take_cut, cuts, rank) if rank in world.remote else partial(given, rank)
        for rank in world.ranks
    }


def _no_cuts(rank: int) -> list[Cuts]:
    return [{}]


def _add_cuts(
    cuts: Mapping[int, Cuts],
    name: str,
    layouts: Sequence[Layout],
    whole: torch.Tensor,
    shares_whole: bool,
    rank: int,
) -> None:
    for layout in layouts:
        part = shards.cut(whole, layout, rank)
        keeps_whole_alive = not shares_whole and part.numel() < whole.numel()
        cuts[rank].setdefault((name, layout), []).append(
            part.clone() if keeps_whole_alive else part
        )


def _send_slices(
    supply: WeightSource,
    world: World,
    cuts: Mapping[int, Cuts],
    name: str,
    layouts: Sequence[Layout],
) -> None:
    """Reads the workers' slices of a tensor, one at a time. They wait in the workers' host memory."""
    for layout in layouts:
        parts = world.scatter(_Slices(supply, name, layout, world))
        world.for_each(partial(_add_slice, cuts, (name, layout), parts))


class _Slices(dict[int, torch.Tensor | None]):
    """Reads a worker's slice when it is looked up."""

    def __init__(self, supply: WeightSource, name: str, layout: Layout, world: World) -> None:
        self._read = partial(supply.read_shard, name, layout)
        self._remote = world.remote

    def __missing__(self, rank: int) -> torch.Tensor | None:
        return self._read(rank) if rank in self._remote else None


def _add_slice(
    cuts: Mapping[int, Cuts], key: tuple[str, Layout], parts: Mapping[int, Any], rank: int
) -> None:
    if parts[rank] is not None:
        cuts[rank].setdefault(key, []).append(parts[rank])


def _take_cut(cuts: Mapping[int, Cuts], rank: int, name: str, layout: Layout) -> torch.Tensor:
    return cuts[rank][name, layout].pop()


def slots_of(optimizer: torch.optim.Optimizer, module: ModuleOp) -> dict[str, torch.Tensor]:
    """Returns the state that an optimizer has already built up, under the program's names."""
    names = convention_of(module).groups
    group_sizes = [len(group["params"]) for group in optimizer.param_groups]
    if any(optimizer.state.values()) and group_sizes != list(map(len, names)):
        raise ShardirError(
            "the optimizer has state, but its groups are not those that the program was exported "
            "with"
        )
    slots = {}
    for group, group_names in zip(optimizer.param_groups, names, strict=False):
        for parameter, name in zip(group["params"], group_names, strict=False):
            entries = optimizer.state.get(parameter, {})
            own = {key: value for key, value in entries.items() if value is not None}
            if own:
                # SGD counts no steps, and only needs to know that its buffer has begun.
                own = {"step": 1} | own
            slots |= {f"{name}.{key}": torch.as_tensor(value) for key, value in own.items()}
    return slots


def has_data(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or is_lazy(tensor))


def _is_dense(tensor: Any) -> bool:
    """Returns whether `tensor` is a strided tensor, and no DTensor."""
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and not hasattr(tensor, "placements")
    )


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Returns whether two tensors can be one tied weight. One without values fits any."""
    if isinstance(first, ShardedTensor) or isinstance(second, ShardedTensor):
        return torch.equal(first, second)
    if not (has_data(first) and has_data(second)):
        return True
    return first.is_set_to(second) or torch.equal(first.to(second), second)
