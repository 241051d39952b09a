"""A step's state as the loop sees it: in the model and in the optimizer, where the loop may change or replace it."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch

from shardir.errors import ShardirWarning
from shardir.frontend.tracing.model_tensors import ModelTensor, tensors_in
from shardir.interop.private.modules import TABLES
from shardir.runtime.distributed.world import World
from shardir.runtime.live.tensor import LiveTensor
from shardir.runtime.state.bindings import Bindings
from shardir.runtime.state.live_model import LiveModel
from shardir.runtime.state.live_optimizer import LiveOptimizer, role_of
from shardir.runtime.state.sharded import Entry, ShardedState, listed


class LiveState:
    """A write to a live tensor reaches the state at once. A tensor that was put in its place is taken in by `sync`."""

    def __init__(
        self, state: ShardedState, world: World, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None
    ) -> None:
        """The state has just been started from this model and this optimizer."""
        self._state, self._world, self._model, self._optimizer = state, world, model, optimizer
        self.bindings = Bindings(state, world)
        self.generation = 0
        """Goes up when variables leave the state, after which the programs that used them cannot run."""
        self._contents: _Contents | None = None
        self._noted = set[frozenset[str]]()
        tensors = tensors_in(model)
        self._live_model = LiveModel(self.bindings, tensors)
        self._live_optimizer = optimizer and LiveOptimizer(self.bindings, optimizer)
        if optimizer is not None:
            self._show_first_slots(tensors)
            _load_without_casts(optimizer, weakref.WeakMethod(self.sync))

    def sync(self) -> None:
        """Makes the state follow the model and the optimizer. Collective if the loop has replaced any tensor."""
        if self._contents and self._contents.are_unchanged() and self.bindings.are_all_ours():
            return
        tensors, optimizer = tensors_in(self._model), self._live_optimizer
        changes, slots = self._live_model.changes(tensors), []
        if optimizer:
            optimizer.find_parameters(tensors)
            slots = optimizer.changes(changes.gone)
        if changes.gone or changes.unbound or slots:
            names = [*changes.gone, *(tensor.name for tensor in changes.unbound)]
            details = {"replaced tensors": names, "replaced optimizer state": slots}
            with self._world.in_step("taking in replaced tensors", lambda: details) as call, torch.no_grad():
                call.writes = True
                self.generation += bool(changes.gone)
                self._live_model.take(changes)
                if optimizer:
                    optimizer.take(slots)
        self._contents = _Contents(self._model, self._optimizer, tensors)
        self._noted.clear()

    def adopt(self, entries: Sequence[Entry], made: Mapping[int, Mapping[str, torch.Tensor]]) -> None:
        """Takes in the states that a new program's @startup has `made` on each rank. They keep any values they had."""
        names = {entry.of if entry.role == "master" else entry.name for entry in entries}
        values = {v.name: self.bindings.shards(v.best) for v in self._state.variables if v.name in names}
        self._state.remove(entry.name for entry in entries)
        self._state.declare(entries)
        for rank, shards in made.items():
            self._state.shards[rank].update((e.name, shards[e.name]) for e in entries if e.name in shards)
        for variable in self._state.variables:
            if variable.name in values:
                self.bindings.move_in(variable, values[variable.name])
        if self._live_optimizer:  # an optimizer's flag, such as amsgrad, may have added slots
            self._live_optimizer.show(list(self._live_optimizer.shown))

    def note_run(self, written: frozenset[str]) -> None:
        """The states that a run has written show which parameters it trains, and which constants it changes."""
        if written not in self._noted:
            entries = [self._state.entries[name] for name in written]
            for entry in entries:
                self.bindings.note_change(entry.name)
            self.show_slots(entry.of for entry in entries if entry.of and entry.role != "master")
            self._noted.add(written)

    def make_room(self, slots: Mapping[str, str | None], dtypes: Mapping[str, torch.dtype]) -> None:
        """For what a checkpoint has of parameters that no program has trained yet, such as a layer that is frozen now.

        `slots` has the parameter of each of the optimizer's states, and `dtypes` the dtype of each weight.
        """
        if not self._live_optimizer:
            return
        state, held = self._state, self._live_optimizer.parameters
        trained = {slot.best.of for slot in state.slots}
        new = {name: of for name, of in slots.items() if of in held and of not in trained}
        state.reserve([state.optimizer_entry(name, role_of(name), of) for name, of in new.items() if of])
        for name in held.keys() & dtypes.keys():
            if dtypes[name].itemsize > state.entries[name].dtype.itemsize == 2:
                self._add_master(name)
        if strangers := sorted({of for of in slots.values() if of in state.entries and of not in held}):
            message = f"the checkpoint has optimizer state for {listed(strangers)}, which this optimizer does not hold"
            warnings.warn(f"{message}; to keep it, add their group before the load", ShardirWarning, stacklevel=2)

    def _add_master(self, name: str) -> None:
        if f"{name}.master" not in self._state.entries:
            self._state.reserve([self._state.optimizer_entry(f"{name}.master", "master", name)])
            variable = next(variable for variable in self._state.weights if variable.name == name)
            self.bindings.move_in(variable, self.bindings.shards(self._state.entries[name]))

    def show_slots(self, parameters: Iterable[str]) -> None:
        """After a step or a load has given parameters their optimizer state."""
        if self._live_optimizer and (new := set(parameters) - self._live_optimizer.shown):
            self._live_optimizer.show(new)
            self._contents = None

    def _show_first_slots(self, tensors: Sequence[ModelTensor]) -> None:
        """Rank 0's optimizer state has been loaded, for the parameters that the first program trains."""
        assert self._optimizer is not None and self._live_optimizer
        self._live_optimizer.find_parameters(tensors)
        started = self._world.all_gather_object(self._live_optimizer.with_state())[0]
        trained = {slot.best.of for slot in self._state.slots}
        for tensor in tensors:
            if tensor.name in trained:
                self._optimizer.state.pop(tensor.tensor, None)
        self._live_optimizer.show(name for name in started if name in trained)


class _Contents:
    """All the dicts and lists that lead to live tensors, to tell quickly that they still hold the same objects."""

    def __init__(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None, tensors: Sequence[ModelTensor]
    ) -> None:
        self._optimizer = optimizer
        slots = list(optimizer.state.values()) if optimizer else []
        live = [*(tensor.tensor for tensor in tensors), *chain.from_iterable(map(dict.values, slots))]
        self._dicts: list[dict[Any, Any]] = [vars(module)[table] for module in model.modules() for table in TABLES]
        self._dicts += [*slots, *(vars(tensor) for tensor in live if isinstance(tensor, LiveTensor))]
        self._sizes, self._items = self._current()

    def are_unchanged(self) -> bool:
        sizes, items = self._current()
        return sizes == self._sizes and len(items) == len(self._items) and all(map(is_, items, self._items))

    def _current(self) -> tuple[list[int], list[Any]]:
        dicts = [*self._dicts, self._optimizer.state] if self._optimizer else self._dicts
        groups = [group["params"] for group in self._optimizer.param_groups] if self._optimizer else []
        return list(map(len, dicts)), list(chain.from_iterable(chain(dicts, map(dict.values, dicts), groups)))


def _load_without_casts(optimizer: torch.optim.Optimizer, sync: weakref.WeakMethod[Any]) -> None:
    """`load_state_dict` would first copy all the state, whole, to each parameter's device and dtype."""
    pending: dict[Any, Any] = {}

    def hold_back(_: object, state_dict: dict[str, Any]) -> dict[str, Any]:
        keys = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        parameters = chain.from_iterable(group["params"] for group in optimizer.param_groups)
        pairs, state = zip(keys, parameters, strict=False), state_dict["state"]
        pending.clear()
        pending.update((parameter, dict(state[key])) for key, parameter in pairs if key in state)
        return {**state_dict, "state": {}}

    def hand_over(_: object) -> None:
        optimizer.state.update(pending)
        pending.clear()

    optimizer.register_load_state_dict_pre_hook(hold_back)
    optimizer.register_load_state_dict_post_hook(hand_over, prepend=True)
    optimizer.register_load_state_dict_post_hook(lambda _: (method := sync()) and method())
