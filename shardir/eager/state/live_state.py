"""A step's state as the loop sees it: in the model and in the optimizer, where the loop may change or replace it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from shardir.comm.world import World
from shardir.eager.live.aliases import follow_aliases
from shardir.eager.live.loans import end_loans
from shardir.eager.live.programs import start_call
from shardir.eager.live.storage import Storage
from shardir.eager.live.tensor import LiveTensor, ref_of
from shardir.eager.state.bindings import Bindings
from shardir.eager.state.live_model import LiveModel
from shardir.eager.state.live_optimizer import LiveOptimizer
from shardir.frontend.tracing.model_tensors import ModelTensor, tensors_in
from shardir.frontend.training.optimizers import is_fusable
from shardir.interop.private.modules import TABLES, dict_versions
from shardir.runtime.room import Room
from shardir.runtime.sharded_state import Entry, ShardedState, Variable
from shardir.runtime.shards import Shards

_loading_without_casts = weakref.WeakSet[torch.optim.Optimizer]()


class _Written(NamedTuple):
    """Those of the model's tensors that a program changes."""

    storages: list[Storage]
    parameters: list[torch.Tensor]


class LiveState:
    """A write to a live tensor reaches the state at once. A tensor that was put in its place is taken in by `sync`."""

    def __init__(self, state: ShardedState, world: World, model: torch.nn.Module) -> None:
        """The state has just been started from this model."""
        self._state, self._world, self._model = state, world, model
        self.bindings = Bindings(state, world)
        self.generation = 0
        """Goes up when variables leave the state, after which the programs that used them cannot run."""
        self._contents: _Contents | None = None
        self._written: dict[frozenset[str], _Written] = {}
        self._tensors = tensors_in(model)
        self.names = {id(tensor.tensor): tensor.name for tensor in self._tensors}
        """The name of each of the model's tensors, by its `id`, as of the last `sync`."""
        self.tensors = {tensor.name: tensor.tensor for tensor in self._tensors}
        self._live_model = LiveModel(self.bindings, self._tensors)
        self._optimizers: list[LiveOptimizer] = []
        self._hooked = weakref.WeakSet[torch.optim.Optimizer]()
        follow_aliases()

    def attach(self, optimizer: torch.optim.Optimizer, *, started: bool = False) -> bool:
        """Makes the state of torch's SGD, Adam or AdamW part of this one. Returns whether it is. Collective.

        It takes the place of an earlier optimizer's for the same parameters, unless programs update with that one.
        `started` says that the first program has loaded it from rank 0.
        """
        if not started:
            self.sync()
        if not is_fusable(optimizer) or any(own.optimizer is optimizer for own in self._optimizers):
            return is_fusable(optimizer)
        new = LiveOptimizer(self.bindings, optimizer)
        new.find_parameters(self._tensors)
        rivals = [own for own in self._optimizers if own.parameters.keys() & new.parameters.keys()]
        if any(rival.is_in_programs for rival in rivals):
            return False
        if misfit := new.misfit():
            raise misfit
        for rival in rivals:
            self._detach(rival)
        self._optimizers.append(new)
        self._contents = None
        self._hook_loading(optimizer)
        if started:
            self._show_first_slots(new)
        return True

    def has_stand_ins(self) -> bool:
        """Whether tensors that are no parameters take the place of some, as they do in `functional_call`."""
        if self._contents and self._contents.are_unchanged():
            return False
        return not all(
            isinstance(tensor, torch.nn.Parameter) for tensor in self._model.parameters()
        )

    def has_moved_to(self, inputs: Callable[[], Iterable[torch.Tensor]]) -> bool:
        """Whether `model.to()` has taken all parameters off their mesh, to the device of a call's inputs."""
        if self._contents and self._contents.are_unchanged():
            return False
        parameters = list(self._model.parameters())
        if not all(
            isinstance(tensor, LiveTensor) and ref_of(tensor).storage.home for tensor in parameters
        ):
            return False
        return bool(parameters) and len({tensor.device for tensor in (*parameters, *inputs())}) == 1

    def sync(self) -> None:
        """Makes the state follow the model and the optimizers. Collective if the loop has replaced any tensor."""
        start_call(self._world)
        end_loans()
        follow_aliases()
        if self._contents and self._contents.are_unchanged() and self.bindings.are_all_ours():
            return
        tensors = self._tensors = tensors_in(self._model)
        self.names = {id(tensor.tensor): tensor.name for tensor in tensors}
        self.tensors = {tensor.name: tensor.tensor for tensor in tensors}
        changes = self._live_model.changes(tensors)
        self._find_parameters()
        slots = [optimizer.changes(changes.gone) for optimizer in self._optimizers]
        if changes.gone or changes.unbound or any(slots):
            names = [*changes.gone, *(tensor.name for tensor in changes.unbound)]
            details = {"replaced tensors": names, "replaced optimizer state": slots}
            with (
                self._world.in_step("taking in replaced tensors", lambda: details) as call,
                torch.no_grad(),
            ):
                call.writes = True
                self.generation += bool(changes.gone)
                self._live_model.take(changes)
                for optimizer, replaced in zip(self._optimizers, slots, strict=True):
                    optimizer.take(replaced)
            follow_aliases()
        self._contents = _Contents(
            self._model, [own.optimizer for own in self._optimizers], tensors
        )
        self._written.clear()

    def adopt(self, entries: Sequence[Entry], made: Mapping[int, Room]) -> None:
        """Takes in the states that a new program's @startup has `made` on each rank. They keep any values they had."""
        names = {entry.of if entry.role == "master" else entry.name for entry in entries}
        values = {
            v.name: self.bindings.shards(v.best) for v in self._state.variables if v.name in names
        }
        self._state.remove(entry.name for entry in entries)
        self._state.remove({f"{name}.master" for name in values} & self._state.provisional)
        self._state.declare(entries)
        self._reserve_masters(values)
        for rank, shards in made.items():
            self._state.shards[rank].update(
                (e.name, shards[e.name]) for e in entries if e.name in shards
            )
        for variable in self._state.variables:
            if variable.name in values:
                self._allocate(variable, values[variable.name], made)
                self.bindings.move_in(variable, values.pop(variable.name))
        self._follow_parameters(names)
        for optimizer in self._optimizers:  # a flag, such as amsgrad, may have added slots
            optimizer.show(list(optimizer.shown))

    def note_run(self, written: frozenset[str]) -> None:
        """Counts a program's writes, so that autograd refuses a graph that has saved the old weights."""
        if written not in self._written:
            self._written[written] = self._first_written(written)
        storages, parameters = self._written[written]
        for storage in storages:
            storage.count_write()
        torch.autograd.graph.increment_version(parameters)

    def start_slots(
        self, optimizer: torch.optim.Optimizer, slots: Mapping[str, Sequence[str]]
    ) -> None:
        next(own for own in self._optimizers if own.optimizer is optimizer).start(slots)

    def add_master(self, name: str) -> None:
        if f"{name}.master" not in self._state.entries:
            self._state.reserve([self._state.optimizer_entry(f"{name}.master", "master", name)])
            variable = next(variable for variable in self._state.weights if variable.name == name)
            self.bindings.move_in(variable, self.bindings.shards(self._state.entries[name]))

    def show_slots(self, parameters: Iterable[str]) -> None:
        """After a step or a load has given parameters their optimizer state."""
        names = set(parameters)
        for optimizer in self._optimizers:
            optimizer.show(names - optimizer.shown)

    def _first_written(self, written: frozenset[str]) -> _Written:
        """The states that a run has written show which parameters it trains, and which constants it changes."""
        entries = [self._state.entries[name] for name in written]
        for entry in entries:
            self.bindings.note_change(entry.name)
        self.show_slots(entry.of for entry in entries if entry.of and entry.role != "master")
        tensors = [tensor for tensor in self._tensors if tensor.name in written]
        storages = [
            storage for tensor in tensors if (storage := self.bindings.storage(tensor.name))
        ]
        return _Written(
            storages, [tensor.tensor for tensor in tensors if tensor.tensor.requires_grad]
        )

    def _find_parameters(self) -> None:
        """An optimizer whose state no longer fits may be a discarded one, so it is refused only when it is used."""
        for optimizer in list(self._optimizers):
            optimizer.find_parameters(self._tensors)
            if misfit := optimizer.misfit():
                if optimizer.is_in_programs:
                    raise misfit
                self._detach(optimizer)

    def _hook_loading(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._hooked:
            self._hooked.add(optimizer)
            _load_without_casts(optimizer, weakref.WeakMethod(self.sync))

    def _detach(self, optimizer: LiveOptimizer) -> None:
        optimizer.leave()
        self._optimizers.remove(optimizer)

    def _allocate(self, variable: Variable, value: Shards, made: Mapping[int, Room]) -> None:
        """Gives a variable's new shards their memory. One that is laid out like its `value` takes that of the value."""
        for entry in variable.entries:
            is_alike = entry is variable.best and (entry.layout, entry.dtype) == (
                value.layout,
                value.dtype,
            )
            for rank, room in made.items():
                if entry.name in room:
                    old = value.tensors[rank]
                    with torch.inference_mode(False):
                        shard = (
                            old
                            if is_alike
                            else torch.empty_like(room[entry.name], device=old.device)
                        )
                    self._state.shards[rank][entry.name] = room.furnish(entry.name, shard)

    def _reserve_masters(self, values: Mapping[str, Shards]) -> None:
        """A program that does not train a parameter, as an evaluation does not, must not round it for one that will."""
        state = self._state
        narrowed = [
            v.name
            for v in state.weights
            if v.name in values and _is_narrower(v.best, values[v.name])
        ]
        trained = [
            name for name in narrowed if name in self.tensors and self.tensors[name].requires_grad
        ]
        state.reserve([state.optimizer_entry(f"{name}.master", "master", name) for name in trained])

    def _follow_parameters(self, moved: Collection[str | None]) -> None:
        """Optimizer state that no program uses goes where its parameter has gone."""
        state = self._state
        for variable in [
            slot for slot in state.slots if slot.best.of in moved and slot.name in state.provisional
        ]:
            old, value = variable.best, self.bindings.shards(variable.best)
            if (
                old.of
                and (entry := state.optimizer_entry(old.name, old.role, old.of)).layout
                != old.layout
            ):
                state.remove([old.name])
                state.reserve([entry])
                self.bindings.move_in(Variable(variable.names, (entry,)), value)

    def _show_first_slots(self, live: LiveOptimizer) -> None:
        """Rank 0's optimizer state has been loaded, for the parameters that the first program trains."""
        live.is_in_programs = True
        started = self._world.all_gather_object(live.with_state())[0]
        trained = {slot.best.of for slot in self._state.slots}
        for name in live.parameters.keys() & trained:
            live.optimizer.state.pop(live.parameters[name], None)
        live.show(name for name in started if name in trained)


class _Contents:
    """All the dicts and lists that lead to live tensors, to tell quickly that they still hold the same objects."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        tensors: Sequence[ModelTensor],
    ) -> None:
        self._optimizers = optimizers
        slots = [entries for optimizer in optimizers for entries in optimizer.state.values()]
        live = [
            *(tensor.tensor for tensor in tensors),
            *chain.from_iterable(map(dict.values, slots)),
        ]
        self._dicts: list[dict[Any, Any]] = [
            vars(module)[table] for module in model.modules() for table in TABLES
        ]
        self._dicts += [
            *slots,
            *(vars(tensor) for tensor in live if isinstance(tensor, LiveTensor)),
        ]
        self._versions, self._members = dict_versions(self._all_dicts()), self._current_members()

    def are_unchanged(self) -> bool:
        return (
            dict_versions(self._all_dicts()) == self._versions
            and self._current_members() == self._members
        )

    def _all_dicts(self) -> Iterable[dict[Any, Any]]:
        return chain(self._dicts, (optimizer.state for optimizer in self._optimizers))

    def _current_members(self) -> list[list[int]]:
        return [
            list(map(id, group["params"]))
            for optimizer in self._optimizers
            for group in optimizer.param_groups
        ]


def _is_narrower(entry: Entry, value: Shards) -> bool:
    return entry.dtype.itemsize < min(value.dtype.itemsize, torch.float32.itemsize)


def _load_without_casts(optimizer: torch.optim.Optimizer, sync: weakref.WeakMethod[Any]) -> None:
    """`load_state_dict` would first copy all the state, whole, to each parameter's device and dtype."""
    optimizer.register_load_state_dict_post_hook(lambda _: (method := sync()) and method())
    if optimizer in _loading_without_casts:
        return
    _loading_without_casts.add(optimizer)
    pending: dict[Any, Any] = {}

    def hold_back(optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        keys = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        parameters = chain.from_iterable(group["params"] for group in optimizer.param_groups)
        pairs, state = zip(keys, parameters, strict=False), state_dict["state"]
        pending.clear()
        pending.update((parameter, dict(state[key])) for key, parameter in pairs if key in state)
        return {**state_dict, "state": {}}

    def hand_over(optimizer: torch.optim.Optimizer) -> None:
        optimizer.state.update(pending)
        pending.clear()

    optimizer.register_load_state_dict_pre_hook(hold_back)
    optimizer.register_load_state_dict_post_hook(hand_over, prepend=True)
