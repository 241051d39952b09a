"""The tensors that this process's ranks keep between steps, and their names."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.comm.world import World
from shardir.dialects.dist.layout import Box, Layout
from shardir.dialects.dist.state import StateOp
from shardir.dialects.dist.types import layout_of
from shardir.dialects.module import mesh_of, states_of
from shardir.dialects.offload import lies_on_host, offloaded
from shardir.interop.dtypes import DTYPES
from shardir.interop.host_tensor import to_host
from shardir.passes.sharding.zero import zero_axes, zero_layout
from shardir.support.caches import shape_cache
from shardir.support.errors import ShardirError, did_you_mean

_zero_layout = lru_cache(maxsize=4096)(zero_layout)


class Entry(NamedTuple):
    """Describes one `dist.state` of a compiled program.

    A master weight or an optimizer's slot names its parameter in `of`.
    """

    name: str
    role: str
    of: str | None
    aliases: tuple[str, ...]
    layout: Layout
    dtype: torch.dtype
    on_host: bool = False
    """Whether its shards are `HostTensor`s."""

    @staticmethod
    def declared_by(op: StateOp) -> "Entry":
        layout = on_processes(layout_of(op.type))
        return Entry(
            op.symbol, op.role, op.of, op.aliases, layout, DTYPES[op.tensor.dtype], op.is_on_host
        )

    def fits(self, op: StateOp) -> bool:
        """Returns whether `op` declares this shape and dtype, in whatever layout."""
        return (self.layout.shape, self.dtype) == (op.tensor.shape, DTYPES[op.tensor.dtype])


class Variable(NamedTuple):
    """A tensor as users and checkpoints see it.

    A parameter and its master weight are two entries, but one variable.
    """

    names: tuple[str, ...]
    """Tied weights have several."""
    entries: tuple[Entry, ...]
    """The states that hold it, the most precise first."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def best(self) -> Entry:
        """The most precise entry."""
        return self.entries[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.best.layout.shape


class ShardedState:
    """The shards of each local rank, by name.

    They are only ever written in place, since the graphs hold them.
    """

    weights: list[Variable]
    """The model's state dict."""
    constants: list[Variable]
    """The model's buffers that are not saved."""
    slots: list[Variable]
    """The optimizer's state, and the loss scale."""

    def __init__(self, module: ModuleOp, world: World) -> None:
        self.mesh = mesh_of(module).with_axes(mesh_of(module).process_axes)
        self.entries: dict[str, Entry] = {}
        self.shards: dict[int, dict[str, torch.Tensor]] = {rank: {} for rank in world.ranks}
        self.provisional: set[str] = set()
        """The entries that no program uses yet.

        The first that does will choose their layout, and replace them.
        """
        self._world = world
        self.zero_axes = zero_axes(module)
        self.offloaded = offloaded(module)
        self.declare(map(Entry.declared_by, states_of(module).values()))

    @property
    def variables(self) -> list[Variable]:
        return [*self.weights, *self.constants, *self.slots]

    def declare(self, entries: Iterable[Entry]) -> None:
        """Adds entries whose shards a program's @startup is about to make."""
        self.entries.update((entry.name, entry) for entry in entries)
        masters = {entry.of: (entry,) for entry in self._with_role("master")}
        self.weights = [
            Variable((entry.name, *entry.aliases), (*masters.get(entry.name, ()), entry))
            for entry in self._with_role("parameter", "buffer")
        ]
        constants = self._with_role("constant")
        self.constants = [Variable((entry.name, *entry.aliases), (entry,)) for entry in constants]
        slots = self._with_role("moment", "counter")
        self.slots = [Variable((entry.name,), (entry,)) for entry in slots]

    def reserve(self, entries: Sequence[Entry]) -> None:
        """Adds provisional entries, full of zeros."""
        self.declare(entries)
        self.provisional.update(entry.name for entry in entries)
        if entries:
            zeros = self.zeros(entries)
            for rank, shards in self.shards.items():
                shards.update(zeros[rank])

    def zeros(self, entries: Sequence[Entry]) -> Mapping[int, Mapping[str, torch.Tensor]]:
        """Returns new shards for some entries, by rank and by name."""
        return self._world.map(partial(_zeros, self._world, entries))[0]

    def optimizer_entry(self, name: str, role: str, of: str) -> Entry:
        """Returns a master, moment or counter for parameter `of`, laid out as the passes would."""
        parameter = self.entries[of]
        if role == "counter":
            return Entry(name, role, of, (), parameter.layout.with_dims(()), torch.float32)
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        on_host = lies_on_host(role, self.offloaded)
        return Entry(name, role, of, (), self.update_layout(of), dtype, on_host)

    def update_layout(self, parameter: str) -> Layout:
        """Returns the layout of a parameter's gradient and optimizer state."""
        return _zero_layout(self.entries[parameter].layout, self.zero_axes)

    def view(self, without: Iterable[str]) -> "ShardedState":
        """Returns a state with the same shards, whose entries can change independently of these."""
        view = copy.copy(self)
        view.entries = dict(self.entries)
        view.provisional = set()
        view.shards = {rank: dict(shards) for rank, shards in self.shards.items()}
        view.remove(without)
        return view

    def part_of(self, ranks: Iterable[int]) -> "ShardedState":
        """Returns the same state with only the shards of these ranks."""
        part = copy.copy(self)
        part.shards = {rank: self.shards[rank] for rank in ranks}
        return part

    def include(self, entry: Entry, tensors: Mapping[int, torch.Tensor]) -> None:
        """Adds an optimizer's state whose shards exist already."""
        self.entries[entry.name] = entry
        self.slots.append(Variable((entry.name,), (entry,)))
        for rank, shards in self.shards.items():
            if entry.layout.holds(entry.layout.mesh.coords(rank)):
                shards[entry.name] = tensors[rank]

    def remove(self, names: Iterable[str]) -> None:
        """Drops entries and their shards. Unknown names are ignored."""
        for name in names:
            self.entries.pop(name, None)
            self.provisional.discard(name)
            for shards in self.shards.values():
                shards.pop(name, None)
        self.declare(())  # to rebuild the lists of variables

    def held(self, entry: Entry) -> dict[int, torch.Tensor]:
        """Returns the shard of each local rank that has one."""
        layout = entry.layout
        return {
            rank: shards[entry.name]
            for rank, shards in self.shards.items()
            if layout.holds(layout.mesh.coords(rank))
        }

    def blocks(self, entry: Entry) -> Iterator[tuple[int, Box, torch.Tensor]]:
        """Yields each dense block that a local rank holds: the rank, the box, and a view of it."""
        for rank, shard in self.held(entry).items():
            for box in entry.layout.boxes(entry.layout.mesh.coords(rank)):
                yield rank, box, window(shard, box.local_offsets, box.sizes)

    def assign(self, value: Variable, whole: torch.Tensor) -> None:
        """Copies the local parts of a global tensor into every entry of a variable."""
        for entry in value.entries:
            for _, box, block in self.blocks(entry):
                block.copy_(window(whole.detach(), box.offsets, box.sizes))

    def _with_role(self, *roles: str) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.role in roles]


def _zeros(world: World, entries: Sequence[Entry], rank: int) -> list[dict[str, torch.Tensor]]:
    """Returns a rank's shard of each entry that it holds, by name."""
    shards = {}
    for entry in entries:
        coords = entry.layout.mesh.coords(rank)
        if entry.layout.holds(coords):
            shape = entry.layout.local_shape(coords)
            with torch.inference_mode(False):
                zeros = torch.zeros(shape, dtype=entry.dtype, device=world.device)
                shards[entry.name] = to_host(zeros) if entry.on_host else zeros
    return [shards]


@shape_cache
def on_processes(layout: Layout) -> Layout:
    """Returns the same layout on the mesh without its microbatch axis.

    That axis may have another size in each of the programs that share a state.
    """
    return layout.seen_on(layout.mesh.with_axes(layout.mesh.process_axes))


def window(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    """Returns a view of the block that starts at `offsets`."""
    slices = (slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
    return tensor[tuple(slices)]


def match_names(
    values: Sequence[Variable],
    shapes: Mapping[str, Sequence[int]],
    source: str,
    same: Callable[[Variable, str, str], bool],
    strict: bool = True,
) -> list[tuple[Variable, str]]:
    """Pairs each value with the name that `source` has it under, or raises if the two do not fit.

    `shapes` is what the source holds, and `same` compares two of its entries for a value with tied
    names.
    """
    found = [(value, [name for name in value.names if name in shapes]) for value in values]
    known = {name for value in values for name in value.names}
    missing = [value.name for value, names in found if not names]
    extra = [name for name in shapes if name not in known]
    if strict and missing:
        raise ShardirError(
            f"{source} is missing {listed(missing)}{did_you_mean(missing[0], extra)}"
        )
    if strict and extra:
        raise ShardirError(f"{source} has the unexpected {listed(extra)}, which the model lacks")
    for value, names in found:
        for name in names:
            if tuple(shapes[name]) != value.shape:
                raise ShardirError(
                    f"{name!r} has the shape {list(shapes[name])} in {source}, but "
                    f"{list(value.shape)} in the model"
                )
            if name != names[0] and not same(value, names[0], name):
                raise ShardirError(
                    f"{names[0]!r} and {name!r} are tied in the model, but differ in {source}"
                )
    return [(value, names[0]) for value, names in found if names]


def require_packed_alike(value: Variable, dtype: torch.dtype, source: str) -> None:
    """Raises if a quantized weight's packed data is to be set from a dense tensor, or the reverse.

    A cast would give wrong values, since it knows nothing of the scales.
    """
    if value.best.role != "parameter":
        return
    own = value.best.dtype
    if own.is_floating_point and own.itemsize > 1 and dtype in (torch.int8, torch.uint8):
        raise ShardirError(
            f"{value.name!r} is quantized in {source}, but is {own} in the model; quantize the "
            "model with the settings that were saved"
        )
    if own.itemsize == 1 and dtype.itemsize > 1:
        raise ShardirError(
            f"{value.name!r} is quantized in the model, but is {dtype} in {source}; build the "
            "model from those weights, as from_pretrained does with a quantization_config"
        )


def listed(names: Sequence[str], most: int = 3) -> str:
    """Returns names for a message, such as `'a', 'b', 'c' and 2 more`."""
    shown = ", ".join(map(repr, names[:most]))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
