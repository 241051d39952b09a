"""Keeping a step's state and the tensors of the model and its optimizers one and the same."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from shardir.comm.world import World
from shardir.dialects.offload import lies_on_host
from shardir.eager.live.aliases import follow_aliases
from shardir.eager.live.loans import end_loans
from shardir.eager.live.op_programs import start_call
from shardir.eager.live.storage import Storage
from shardir.eager.live.tensor import LiveTensor, ref_of
from shardir.eager.state.bindings import Bindings
from shardir.eager.state.live_model import LiveModel, ModelChanges
from shardir.eager.state.live_optimizer import LiveOptimizer
from shardir.eager.state.loading import load_without_casts
from shardir.eager.state.snapshot import ContainerSnapshot
from shardir.frontend.tracing.model_tensors import ModelTensor, tensors_in
from shardir.frontend.training.optimizers import is_fusable
from shardir.runtime.room import Room
from shardir.runtime.sharded_state import Entry, ShardedState, Variable
from shardir.runtime.shards import Shards


class _Written(NamedTuple):
    """Those of the model's tensors that a program changes."""

    storages: list[Storage]
    parameters: list[torch.Tensor]


class LiveState:
    """A sharded state, with the model and the optimizers through which the loop reaches it.

    A write to a live tensor reaches the state at once. A tensor that the loop has put in the place
    of one is taken in by `sync`.
    """

    def __init__(self, state: ShardedState, world: World, model: torch.nn.Module) -> None:
        """Makes the tensors of `model` live. `state` has just been started from their values."""
        self._state = state
        self._world = world
        self._model = model
        self.bindings = Bindings(state, world)
        self.generation = 0
        """Goes up when variables leave the state. The programs that used them cannot run again."""
        self._containers: ContainerSnapshot | None = None
        self._written: dict[frozenset[str], _Written] = {}
        self._tensors = tensors_in(model)
        self.names = {id(tensor.tensor): tensor.name for tensor in self._tensors}
        """The name of each of the model's tensors, by its `id`, as of the last `sync`."""
        self.tensors = {tensor.name: tensor.tensor for tensor in self._tensors}
        self._live_model = LiveModel(self.bindings, self._tensors)
        self._optimizers: list[LiveOptimizer] = []
        self._left_optimizers: set[str] = set()
        self._hooked = weakref.WeakSet[torch.optim.Optimizer]()
        follow_aliases()

    @property
    def quantized_parts(self) -> dict[str, ModelTensor]:
        """The packed data and the scales of the model's quantized weights, by name."""
        return {tensor.name: tensor for tensor in self._tensors if tensor.part}

    def attach(self, optimizer: torch.optim.Optimizer, *, started: bool = False) -> bool:
        """Makes the state of torch's SGD, Adam or AdamW part of this one. Collective.

        Returns whether it is. It takes the place of an earlier optimizer's for the same parameters,
        unless programs update with that one. `started` says that the first program has loaded it
        from rank 0.
        """
        if not started:
            self.sync()
        if not is_fusable(optimizer):
            return False
        if any(own.optimizer is optimizer for own in self._optimizers):
            return True
        new = LiveOptimizer(self.bindings, optimizer, self._left_optimizers)
        new.find_parameters(self._tensors)
        rivals = [own for own in self._optimizers if own.parameters.keys() & new.parameters.keys()]
        if any(rival.is_in_programs for rival in rivals):
            return False
        if misfit := new.misfit():
            raise misfit
        for rival in rivals:
            self._detach(rival)
        self._optimizers.append(new)
        self._containers = None
        self._hook_loading(optimizer)
        if started:
            self._show_first_slots(new)
        return True

    def has_stand_ins(self) -> bool:
        """Returns whether plain tensors have replaced parameters, as in `functional_call`."""
        if self._containers and self._containers.are_unchanged():
            return False
        parameters = self._model.parameters()
        return not all(isinstance(tensor, torch.nn.Parameter) for tensor in parameters)

    def has_moved_to(self, inputs: Callable[[], Iterable[torch.Tensor]]) -> bool:
        """Returns whether `model.to()` has moved all parameters to the inputs' device."""
        if self._containers and self._containers.are_unchanged():
            return False
        parameters = list(self._model.parameters())
        if not parameters or not all(map(_is_off_its_mesh, parameters)):
            return False
        return len({tensor.device for tensor in (*parameters, *inputs())}) == 1

    def sync(self) -> None:
        """Makes the state follow the model and the optimizers.

        Collective if the loop has replaced any tensor.
        """
        start_call(self._world)
        end_loans()
        follow_aliases()
        if self._containers and self._containers.are_unchanged() and self.bindings.are_all_ours():
            return
        self._tensors = tensors_in(self._model)
        self.names = {id(tensor.tensor): tensor.name for tensor in self._tensors}
        self.tensors = {tensor.name: tensor.tensor for tensor in self._tensors}
        changes = self._live_model.changes(self._tensors)
        self._find_parameters()
        slots = [optimizer.changes(changes.gone) for optimizer in self._optimizers]
        if changes.gone or changes.unbound or any(slots):
            self._take(changes, slots)
            follow_aliases()
        optimizers = [own.optimizer for own in self._optimizers]
        self._containers = ContainerSnapshot(self._model, optimizers, self._tensors)
        self._written.clear()

    def adopt(self, entries: Sequence[Entry], made: Mapping[int, Room]) -> None:
        """Takes in the states that a new program's @startup has `made` on each rank. Collective.

        A variable that was here before keeps its value, in the new layout.
        """
        state = self._state
        names = {entry.of if entry.role == "master" else entry.name for entry in entries}
        were_on_host = {variable.name for variable in state.variables if variable.best.on_host}
        values = {
            variable.name: self.bindings.shards(variable.best)
            for variable in state.variables
            if variable.name in names
        }
        state.remove(entry.name for entry in entries)
        state.remove({f"{name}.master" for name in values} & state.provisional)
        state.declare(entries)
        self._reserve_masters(values)
        for rank, room in made.items():
            held = (entry.name for entry in entries if entry.name in room)
            state.shards[rank].update((name, room[name]) for name in held)
        for variable in state.variables:
            if variable.name in values:
                self._allocate(variable, values[variable.name], variable.name in were_on_host, made)
                self.bindings.move_in(variable, values.pop(variable.name))
        self._follow_parameters(names)
        for optimizer in self._optimizers:  # a flag, such as amsgrad, may have added slots
            optimizer.show(list(optimizer.shown))

    def offload(self, kinds: tuple[str, ...]) -> None:
        """Moves the state of these `kinds` to the host, and the rest to the device. Collective."""
        state = self._state
        state.offloaded = kinds
        moved = {
            name: entry._replace(on_host=not entry.on_host)
            for name, entry in state.entries.items()
            if entry.on_host != lies_on_host(entry.role, kinds)
        }
        state.declare(moved.values())
        for variable in state.variables:
            if entries := [entry for entry in variable.entries if entry.name in moved]:
                self.bindings.reallocate(variable, entries)

    def note_run(self, written: frozenset[str]) -> None:
        """Counts a program's writes, so that autograd refuses a graph with the old weights."""
        if written not in self._written:
            self._written[written] = self._first_written(written)
        storages, parameters = self._written[written]
        for storage in storages:
            storage.count_write()
        torch.autograd.graph.increment_version(parameters)

    def start_slots(
        self, optimizer: torch.optim.Optimizer, slots: Mapping[str, Sequence[str]]
    ) -> None:
        """Gives parameters the slots that an attached optimizer's fused update needs."""
        next(own for own in self._optimizers if own.optimizer is optimizer).start(slots)

    def add_master(self, name: str) -> None:
        """Gives a parameter a master weight with its present value, unless it has one.

        Collective.
        """
        if f"{name}.master" not in self._state.entries:
            self._state.reserve([self._state.optimizer_entry(f"{name}.master", "master", name)])
            variable = next(variable for variable in self._state.weights if variable.name == name)
            self.bindings.move_in(variable, self.bindings.shards(self._state.entries[name]))

    def show_slots(self, parameters: Iterable[str]) -> None:
        """Puts these parameters' slots into `optimizer.state`, once a step or load has set them."""
        names = set(parameters)
        for optimizer in self._optimizers:
            optimizer.show(names - optimizer.shown)

    def _take(self, changes: ModelChanges, slots: Sequence[Sequence[str]]) -> None:
        """Copies in what the loop has replaced. `slots` lists the parameters for each optimizer."""
        names = [*changes.gone, *(tensor.name for tensor in changes.unbound)]
        details = {"replaced tensors": names, "replaced optimizer state": slots}
        in_step = self._world.in_step("taking in replaced tensors", lambda: details)
        with in_step as call, torch.no_grad():
            call.writes = True
            if changes.gone:
                self.generation += 1
            self._live_model.take(changes)
            for optimizer, replaced in zip(self._optimizers, slots, strict=True):
                optimizer.take(replaced)

    def _first_written(self, written: frozenset[str]) -> _Written:
        """Returns the model's tensors among the states that a run has written.

        Those states also show which parameters now have optimizer state, and which constants
        change.
        """
        entries = [self._state.entries[name] for name in written]
        for entry in entries:
            self.bindings.note_change(entry.name)
        self.show_slots(entry.of for entry in entries if entry.of and entry.role != "master")
        tensors = [tensor for tensor in self._tensors if tensor.name in written]
        storages = [self.bindings.storage(tensor.name) for tensor in tensors]
        parameters = [tensor.tensor for tensor in tensors if tensor.tensor.requires_grad]
        return _Written([storage for storage in storages if storage], parameters)

    def _find_parameters(self) -> None:
        """Has each optimizer find its parameters again, and detaches those that no longer fit.

        Such an optimizer may be a discarded one, so it is refused only if it is in use. A parameter
        has one set of slots, so of two optimizers that have come to share one, only one stays.
        """
        taken: set[str] = set()
        for optimizer in sorted(self._optimizers, key=lambda own: not own.is_in_programs):
            optimizer.find_parameters(self._tensors)
            misfit = optimizer.misfit()
            if misfit and optimizer.is_in_programs:
                raise misfit
            if misfit or not (optimizer.is_in_programs or taken.isdisjoint(optimizer.parameters)):
                self._detach(optimizer, taken)
            else:
                taken.update(optimizer.parameters)

    def _hook_loading(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._hooked:
            self._hooked.add(optimizer)
            sync = weakref.WeakMethod(self.sync)  # The optimizer must not keep the state alive.
            optimizer.register_load_state_dict_post_hook(lambda _: (method := sync()) and method())
            load_without_casts(optimizer)

    def _detach(self, optimizer: LiveOptimizer, others: Collection[str] = ()) -> None:
        optimizer.leave(others)
        self._optimizers.remove(optimizer)

    def _allocate(
        self, variable: Variable, value: Shards, was_on_host: bool, made: Mapping[int, Room]
    ) -> None:
        """Gives a variable's new shards their memory: that of `value`, if it is laid out alike."""
        for entry in variable.entries:
            is_alike = entry.layout == value.layout and entry.dtype == value.dtype
            takes_over = is_alike and entry is variable.best and entry.on_host == was_on_host
            on_host = self._state.zeros([entry]) if entry.on_host and not takes_over else None
            for rank, room in made.items():
                if entry.name not in room:
                    continue
                shard = value.tensors[rank]
                if on_host:
                    shard = on_host[rank][entry.name]
                elif not takes_over:
                    with torch.inference_mode(False):
                        shard = shard.new_empty(room[entry.name].shape, dtype=entry.dtype)
                self._state.shards[rank][entry.name] = room.furnish(entry.name, shard)

    def _reserve_masters(self, values: Mapping[str, Shards]) -> None:
        """Keeps a master weight for each trainable parameter that the new program would round.

        A program that does not train it, such as an evaluation, must not lose digits for one that
        will.
        """
        masters = []
        for variable in self._state.weights:
            name = variable.name
            is_trainable = name in self.tensors and self.tensors[name].requires_grad
            if is_trainable and name in values and _is_narrower(variable.best, values[name]):
                masters.append(self._state.optimizer_entry(f"{name}.master", "master", name))
        self._state.reserve(masters)

    def _follow_parameters(self, moved: Collection[str | None]) -> None:
        """Lays out the optimizer state that no program uses as its parameter now needs."""
        state = self._state
        for slot in list(state.slots):
            old = slot.best
            if not old.of or old.of not in moved or slot.name not in state.provisional:
                continue
            new = state.optimizer_entry(old.name, old.role, old.of)
            if (new.layout, new.on_host) != (old.layout, old.on_host):
                value = self.bindings.shards(old)
                state.remove([old.name])
                state.reserve([new])
                self.bindings.move_in(Variable(slot.names, (new,)), value)

    def _show_first_slots(self, live: LiveOptimizer) -> None:
        """Shows the optimizer state that the first program has loaded from rank 0. Collective."""
        live.is_in_programs = True
        started = self._world.all_gather_object(live.with_state())[0]
        trained = {slot.best.of for slot in self._state.slots if slot.best.of}
        live.show_started(trained, set(started))
        follow_aliases()


def _is_off_its_mesh(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, LiveTensor) and ref_of(tensor).storage.home is not None


def _is_narrower(entry: Entry, value: Shards) -> bool:
    return entry.dtype.itemsize < min(value.dtype.itemsize, torch.float32.itemsize)
