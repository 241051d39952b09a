"""Keeping `optimizer.state` and a step's optimizer state one and the same."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary, ref

import torch

from shardir.dialects.optim import AdamOp, SgdOp
from shardir.eager.live.origins import MemoryOrigin, is_ordinary, note_origin
from shardir.eager.live.storage import Ref, Storage
from shardir.eager.live.tensor import live, turn_into
from shardir.eager.state.bindings import Bindings
from shardir.frontend.tracing.model_tensors import ModelTensor
from shardir.runtime.sharded_state import Entry, Variable
from shardir.support.errors import ShardirError

_COUNTER = "step"


class LiveOptimizer:
    """Keeps the slots of one SGD, Adam or AdamW in a sharded state, as live tensors.

    A slot is one tensor of `optimizer.state`, and is called `"{parameter}.{key}"` in the sharded
    state. As in eager PyTorch, a parameter's slots show in `optimizer.state` only once it has been
    updated.
    """

    def __init__(
        self, bindings: Bindings, optimizer: torch.optim.Optimizer, left: set[str]
    ) -> None:
        self._bindings = bindings
        self._state = bindings.state
        self.optimizer = optimizer
        self._is_sgd = isinstance(optimizer, torch.optim.SGD)
        keys = (SgdOp if self._is_sgd else AdamOp).SLOT_NAMES
        self._keys = sorted(keys, key=lambda key: key != _COUNTER)  # in torch's order
        self.parameters: dict[str, torch.Tensor] = {}
        self.is_in_programs = False
        """Whether compiled programs update with this optimizer, so that it cannot be detached."""
        self.shown: set[str] = set()
        """The parameters whose state is in `optimizer.state`."""
        self._left = left
        """Those that have left the groups of any of the state's optimizers, which share this set.

        Their slots count only if they come back with them.
        """
        self._originals = WeakValueDictionary(
            (id(value), value)
            for entries in optimizer.state.values()
            for value in entries.values()
            if type(value) is torch.Tensor
        )
        """The tensors that the optimizer has come with, by `id`. Each becomes live in place."""

    def find_parameters(self, tensors: Sequence[ModelTensor]) -> None:
        """Notes which of the model's tensors the optimizer's groups hold now."""
        groups = self.optimizer.param_groups
        held = {id(parameter) for group in groups for parameter in group["params"]}
        self.parameters = {own.name: own.tensor for own in tensors if id(own.tensor) in held}
        self._left |= self.shown - self.parameters.keys()
        self.shown &= self.parameters.keys()

    def with_state(self) -> list[str]:
        """Returns the parameters that have something in `optimizer.state`."""
        return [name for name in self.parameters if self._entries(name)]

    def changes(self, gone: Collection[str]) -> list[str]:
        """Returns the parameters whose state the loop has replaced, loaded or cleared."""
        return [name for name in self.parameters if self._has_changed(name, name in gone)]

    def misfit(self) -> ShardirError | None:
        """Returns an error if a slot's shape does not fit its parameter, as after a resize."""
        for name, parameter in self.parameters.items():
            for key, tensor in self._entries(name).items():
                shape = () if key == _COUNTER else parameter.shape
                if tensor.shape != shape:
                    return ShardirError(
                        f"the optimizer's {key!r} for {name!r} has the shape "
                        f"{list(tensor.shape)}, but should have {list(shape)}; load a state that "
                        "fits the model, or clear it"
                    )
        return None

    def take(self, names: Sequence[str]) -> None:
        """Makes the state follow the optimizer's entries for some parameters. Collective."""
        given = {name: self._entries(name) for name in names}
        slots = [f"{name}.{key}" for name in names for key in self._keys]
        self._bindings.release(slot for slot in slots if not self._is_kept(slot, given))
        self._state.reserve(self._missing_slots(given))
        for name in names:
            for key, variable in self._slots(name).items():
                if not self._bindings.storage(variable.name):
                    zeros = torch.zeros(()).expand(variable.shape)
                    self._bindings.copy_in(variable, given[name].get(key, zeros))
        self.shown -= set(names)
        self._left -= set(names)
        self.show(name for name in names if given[name])

    def start(self, slots: Mapping[str, Sequence[str]]) -> None:
        """Gives parameters the slots that their first update outside a program needs."""
        missing = self._missing_slots(slots)
        names = [name for name, keys in slots.items() if keys]
        if missing or not self.shown.issuperset(names):
            self._state.reserve(missing)
            self.show(names)

    def leave(self, others: Collection[str] = ()) -> None:
        """Takes the optimizer's state out of the sharded state.

        Its live tensors keep their values. `others` are parameters that another optimizer has too.
        """
        own = (name for name in self.parameters if name in self.shown or name not in others)
        slots = [slot.name for name in own for slot in self._slots(name).values()]
        self._bindings.release(slots)
        self._state.remove(slots)

    def show(self, names: Iterable[str]) -> None:
        """Puts the state of parameters into `optimizer.state`."""
        wanted = set(names)
        for name in (name for name in self.parameters if name in wanted):
            self.shown.add(name)
            for key, variable in self._slots(name).items():
                if self._is_torchs(key):
                    self._show_slot(self.optimizer.state[self.parameters[name]], key, variable)

    def show_started(self, names: Collection[str], with_state: Collection[str]) -> None:
        """Shows the slots that a program has started from rank 0's optimizer, for `names`.

        `with_state` are the parameters that had state there. Whatever else this rank had is
        dropped.
        """
        state = self.optimizer.state
        for name in self.parameters.keys() & names:
            parameter = self.parameters[name]
            if name not in with_state:
                state.pop(parameter, None)
                continue
            for key in state[parameter].keys() - self._slots(name).keys():
                del state[parameter][key]
        self.show(name for name in with_state if name in names)

    def _show_slot(self, entries: dict[str, Any], key: str, variable: Variable) -> None:
        old: Any = entries.get(key)
        if self._bindings.is_bound(old, variable.name):
            return
        storage = self._bindings.storage(variable.name) or self._bindings.bind(variable)
        with torch.inference_mode(False):
            if self._originals.pop(id(old), None) is not None and is_ordinary(old):
                _make_slot(old, storage)
            else:
                entries[key] = live(Ref.to_all_of(storage))

    def _missing_slots(self, keys: Mapping[str, Iterable[str]]) -> list[Entry]:
        """Returns entries for those of each parameter's keys that the sharded state lacks."""
        return [
            self._state.optimizer_entry(f"{name}.{key}", role_of(key), name)
            for name, own in keys.items()
            for key in own
            if f"{name}.{key}" not in self._state.entries
        ]

    def _entries(self, name: str) -> dict[str, torch.Tensor]:
        """Returns what `optimizer.state` has for a parameter, with numbers as tensors."""
        own = self.optimizer.state.get(self.parameters[name], {})
        entries = {key: own[key] for key in self._keys if own.get(key) is not None}
        if self._is_sgd and entries:
            # torch's SGD counts no steps. Our counter only tells that the buffer has begun.
            entries[_COUNTER] = 1.0
        return {
            key: value if isinstance(value, torch.Tensor) else torch.tensor(float(value))
            for key, value in entries.items()
        }

    def _slots(self, name: str) -> dict[str, Variable]:
        """Returns the variables that the sharded state has for a parameter, by torch's key."""
        found = {key: self._state.entries.get(f"{name}.{key}") for key in self._keys}
        return {key: Variable((entry.name,), (entry,)) for key, entry in found.items() if entry}

    def _has_changed(self, name: str, is_gone: bool) -> bool:
        entries = self._entries(name)
        if name not in self.shown or is_gone:
            return bool(entries) or name in self._left
        keys = filter(self._is_torchs, entries.keys() | self._slots(name).keys())
        return not all(self._bindings.is_bound(entries.get(key), f"{name}.{key}") for key in keys)

    def _is_kept(self, slot: str, given: Mapping[str, Mapping[str, torch.Tensor]]) -> bool:
        name, _, key = slot.rpartition(".")
        return self._bindings.is_bound(given[name].get(key), slot)

    def _is_torchs(self, key: str) -> bool:
        """Returns whether torch's optimizer has this key too, so that the slot is shown."""
        return not (self._is_sgd and key == _COUNTER)


def _make_slot(tensor: torch.Tensor, storage: Storage) -> None:
    """Makes an ordinary tensor the live one for a slot. Its aliases are left to `follow_aliases`.

    Updates do not count their writes to slots. So the storage counts as written from the start,
    and an alias that cannot follow it is refused at once.
    """
    memory = turn_into(tensor, live(Ref.to_all_of(storage)))
    note_origin(storage, MemoryOrigin(memory, ref(tensor), storage.version))
    storage.count_write()


def role_of(slot: str) -> str:
    """Returns the role of a slot's `dist.state`, from its name or its key."""
    return "counter" if slot.rpartition(".")[2] == _COUNTER else "moment"
