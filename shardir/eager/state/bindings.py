"""Which storage of live tensors stands for each variable of a step's state."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch

from shardir.comm.world import World
from shardir.eager.live.dispatch import shards_of
from shardir.eager.live.storage import Storage, Write
from shardir.eager.live.tensor import LiveTensor, ref_of
from shardir.eager.state.write_log import WriteLog
from shardir.frontend.tracing.lazy import materialize
from shardir.runtime.sharded_state import Entry, ShardedState, Variable
from shardir.runtime.shards import ByRank, Shards


class _Bound(NamedTuple):
    """A variable's storage, and the shards that it was given."""

    storage: Storage
    copies: tuple[Shards, ...]
    """The state's shards. The storage has others if another step has taken it since."""


class Bindings:
    """Points the storages of live tensors at a state's shards, and hears of writes to them.

    Two models may share a parameter. Its storage is then bound to the state that has synced last.
    """

    def __init__(self, state: ShardedState, world: World) -> None:
        self.state = state
        self.world = world
        self.log = WriteLog()
        self.changed_constants: set[str] = set()
        """The constants that have been written. Programs keep what they compute from the others."""
        self._bound: dict[str, _Bound] = {}
        self._checked_at = -1

    def storage(self, name: str, *, narrowed: bool = False) -> Storage | None:
        """Returns the storage that stands for a variable, or None if none has its shards.

        `narrowed` is for a parameter during an optimizer's step, when it has other shards than the
        state's.
        """
        bound = self._bound.get(name)
        if bound and (narrowed or bound.storage.copies is bound.copies):
            return bound.storage
        return None

    def is_bound(self, tensor: object, name: str) -> bool:
        """Returns whether `tensor` is the variable itself, and no copy or part of it."""
        if not isinstance(tensor, LiveTensor):
            return False
        return ref_of(tensor).is_all and ref_of(tensor).storage is self.storage(name)

    def reusable_storage(self, tensor: torch.Tensor) -> Storage | None:
        """Returns a live tensor's storage if `bind` can take it, so that its aliases follow too."""
        if not isinstance(tensor, LiveTensor) or ref_of(tensor).views:
            return None
        storage = ref_of(tensor).storage
        if self._has(storage):  # It was assigned to another variable as well.
            return None
        if storage.world.device != self.world.device:  # Its aliases stay on their device.
            return None
        return storage

    def are_all_ours(self) -> bool:
        """Returns whether every bound storage still has this state's shards."""
        if self._checked_at != Storage.moves:
            if not all(storage.copies is copies for storage, copies in self._bound.values()):
                return False
            self._checked_at = Storage.moves
        return True

    def bind(
        self, variable: Variable, storage: Storage | None = None, dtype: torch.dtype | None = None
    ) -> Storage:
        """Points a storage, by default a new one, at a variable's shards.

        Its own value is dropped.
        """
        copies = tuple(map(self.shards, variable.entries))
        storage = storage or Storage(copies, dtype)
        storage.copies = copies
        storage.on_write = partial(self._note_write, variable.name)
        self._bound[variable.name] = _Bound(storage, copies)
        return storage

    def release(self, names: Iterable[str]) -> None:
        """Unbinds variables that are about to get other values, or to go.

        Whoever still holds their live tensors keeps the old values.
        """
        for name in names:
            if storage := self.storage(name):
                storage.move_out()
            self._bound.pop(name, None)
            self.log.forget(name)

    def copy_in(self, variable: Variable, tensor: torch.Tensor) -> None:
        """Sets a variable to a live tensor's value, or to rank 0's ordinary tensor. Collective."""
        target = Storage(list(map(self.shards, variable.entries)))
        if isinstance(tensor, LiveTensor) and ref_of(tensor).storage.best.lies_beside(target.best):
            ref = ref_of(tensor)
            value = shards_of(ref) if ref.views else ref.storage.read(ref.storage.precise_dtype)
            target.write(value, Write("copy_", ()))
        else:
            if isinstance(tensor, LiveTensor):
                whole = tensor.full_tensor()
            else:
                whole = materialize([tensor])[0].detach()
            whole = whole.to(self.world.device, copy=not self.world.runs_all_ranks)
            self.state.assign(variable, self.world.broadcast(whole))
        self.note_change(variable.name)

    def move_in(self, variable: Variable, value: Shards) -> None:
        """Fills a variable's new shards, and points its live tensors at them. Collective."""
        for entry in variable.entries:
            self.shards(entry).copy_(value)
        if storage := self.storage(variable.name):
            self.bind(variable, storage)

    def reallocate(self, variable: Variable, entries: Iterable[Entry]) -> None:
        """Gives some of a variable's entries new memory, where they say, with the same values."""
        for entry in entries:
            value = self.shards(entry)
            for rank, zeros in self.state.zeros([entry]).items():
                self.state.shards[rank].update(zeros)
            self.shards(entry).copy_(value)
        if storage := self.storage(variable.name):
            self.bind(variable, storage)

    def shards(self, entry: Entry) -> Shards:
        """Returns the state's own shards of an entry."""
        held = self.state.held(entry)
        nothing = torch.empty(0, dtype=entry.dtype, device=self.world.device)
        tensors = {rank: held.get(rank, nothing) for rank in self.world.ranks}
        return Shards(self.world, entry.layout, tensors, repr(entry.name.removesuffix(".master")))

    def tensors_of(self, name: str) -> ByRank:
        """Returns the state's own shards of an optimizer's slot, by rank."""
        storage = self.storage(name)
        return (storage.best if storage else self.shards(self.state.entries[name])).tensors

    def note_change(self, name: str) -> None:
        """Notes that an entry has been written, which matters only for a constant."""
        if self.state.entries[name].role == "constant":
            self.changed_constants.add(name)

    def _has(self, storage: Storage) -> bool:
        if storage.on_write is None:
            return False
        return any(storage.copies is bound.copies for bound in self._bound.values())

    def _note_write(self, name: str, write: Write) -> None:
        self.note_change(name)
        if not self.world.runs_all_ranks:
            self.log.note(name, write)
