"""Checkpoints of a live model and its optimizers.

A load grows the state by what the checkpoint holds, and any optimizer's own state is saved too.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardir.checkpoint import moments
from shardir.checkpoint.chunks import Stored
from shardir.checkpoint.deferred import DeferredRead
from shardir.checkpoint.hooks import CheckpointHooks, Record
from shardir.checkpoint.packing import require_same_packing
from shardir.dialects.dist.layout import Layout
from shardir.eager.live.dispatch import shards_of
from shardir.eager.live.tensor import LiveTensor, as_tensor, ref_of
from shardir.eager.state.live_optimizer import role_of
from shardir.eager.state.live_state import LiveState
from shardir.frontend.training.optimizers import is_fusable
from shardir.interop import trees
from shardir.runtime.sharded_state import Entry, ShardedState, listed
from shardir.runtime.shards import Shards
from shardir.support.errors import ShardirError, ShardirWarning

_FUSABLE = "SGD, Adam or AdamW"


class LiveHooks(CheckpointHooks):
    """Adds the state of `optimizers` to a save or a load.

    That of SGD, Adam and AdamW is part of the sharded state already. Any other optimizer is saved
    as its `state_dict()`: the tensors as further slots, and the rest in the record, under
    "optimizers".

    `trained_only` leaves out the parameters that no optimizer holds, such as an adapter's base.
    """

    def __init__(
        self,
        live: LiveState,
        optimizers: Sequence[torch.optim.Optimizer],
        trained_only: bool = False,
    ) -> None:
        self._trained_only = trained_only
        self._live = live
        self._world = live.bindings.world
        self._optimizers = optimizers
        self._unfused = [optimizer for optimizer in optimizers if not is_fusable(optimizer)]
        self._loaded: list[list[Shards]] = []
        """For each unfused optimizer, the tensors that the load fills."""

    def details(self) -> dict[str, object]:
        return self._live.bindings.log.details()

    def before_save(self, state: ShardedState, record: Record) -> ShardedState:
        view = self._view(state)
        if self._unfused:
            record["optimizers"] = [self.add_state_of(each, view) for each in self._unfused]
        return view

    def add_state_of(self, optimizer: torch.optim.Optimizer, view: ShardedState) -> Record:
        """Puts the optimizer's tensors into `view`, and returns the rest."""
        try:
            tensors, tree = trees.flatten(moments.taken_apart(optimizer.state_dict()))
        except ShardirError as error:
            cause = error.message.rpartition(", ")[2]
            raise ShardirError(
                f"the state of {type(optimizer).__name__} may hold only tensors, numbers, strings "
                f"and containers of those, {cause}, since a load never runs code"
            ) from None
        parameters = self._parameters_of(optimizer)
        names = []
        for tensor, path in zip(tensors, trees.paths(tree), strict=True):
            # A parameter's state has a path such as ("state", 3, "sum").
            of = parameters.get(path[1]) if len(path) > 2 and path[0] == "state" else None
            parts = (of, *path[2:]) if of else ("optimizer", *path)
            name = ".".join(map(str, parts))
            # A wrapper's state may include that of the optimizer inside it.
            while name in view.entries:
                name += "'"
            shards = self._shards(tensor, view)
            view.include(Entry(name, "moment", of, (), shards.layout, shards.dtype), shards.tensors)
            names.append(name)
        on_cpu = [
            name
            for name, tensor in zip(names, tensors, strict=True)
            if tensor.is_cpu and not tensor.ndim
        ]
        return {"class": type(optimizer).__name__, "tree": tree, "tensors": names, "on_cpu": on_cpu}

    def before_load(
        self, state: ShardedState, record: Record, tensors: Mapping[str, Stored]
    ) -> ShardedState:
        saved = record.get("optimizers", []) if self._optimizers else []
        self._require_same_optimizers(saved, record)
        unfused = {name for own in record.get("optimizers", []) for name in own["tensors"]}
        slots = record["slots"]
        self._grow(state, {name: of for name, of in slots.items() if name not in unfused}, tensors)
        view = self._view(state)
        for own in saved:
            names = own["tensors"]
            room = [self._make_room(name, slots[name], tensors[name], view) for name in names]
            self._loaded.append(room)
        return view

    def vet_weights(self, tensors: Mapping[str, Stored], source: str) -> None:
        parts = self._live.quantized_parts
        unread = {name: DeferredRead.of(tensors[name]) for name in parts if name in tensors}
        require_same_packing(parts, unread, source)

    def after_load(self, record: Record | None) -> None:
        self._live.bindings.log.clear()
        if record is None:
            return
        self._live.show_slots(filter(None, record["slots"].values()))
        saved = record.get("optimizers", ())
        for optimizer, own, room in zip(self._unfused, saved, self._loaded, strict=False):
            values = (
                shards.first.cpu() if name in own["on_cpu"] else as_tensor(shards)
                for name, shards in zip(own["tensors"], room, strict=True)
            )
            optimizer.load_state_dict(moments.put_together(trees.unflatten(own["tree"], values)))

    def _view(self, state: ShardedState) -> ShardedState:
        """Returns the state without other optimizers' slots, or what `trained_only` leaves out."""
        fused = [optimizer for optimizer in self._optimizers if is_fusable(optimizer)]
        held = self._held_by(fused)
        left_out = [slot.name for slot in state.slots if slot.best.of and slot.best.of not in held]
        if self._trained_only:
            trained = self._held_by(self._optimizers)
            parts = self._live.quantized_parts
            for weight in state.weights:
                is_parameter = weight.entries[-1].role == "parameter" or weight.name in parts
                if is_parameter and weight.name not in trained:
                    left_out += [entry.name for entry in weight.entries]
        return state.view(without=left_out)

    def _require_same_optimizers(self, saved: Sequence[Record], record: Record) -> None:
        """Raises unless the checkpoint's unfused optimizers have the classes and groups of ours."""
        theirs = [
            _describe(own["class"], trees.unflatten(own["tree"], own["tensors"])) for own in saved
        ]
        ours = [_describe(type(each).__name__, each.state_dict()) for each in self._unfused]
        had_an_optimizer = saved or record["hyperparameters"]
        if theirs != ours and had_an_optimizer:
            raise ShardirError(
                "the checkpoint was saved with another optimizer "
                f"({', '.join(theirs) or _FUSABLE}, and not {', '.join(ours) or _FUSABLE}); "
                "pass weights_only=True to load the weights alone"
            )

    def _grow(
        self, state: ShardedState, slots: Mapping[str, str | None], tensors: Mapping[str, Stored]
    ) -> None:
        """Makes room for the slots and masters of parameters that no program has trained yet.

        A layer that is frozen now may have been trained before the save.
        """
        held = self._held_by(self._optimizers)
        trained = {slot.best.of for slot in state.slots}
        new = {name: of for name, of in slots.items() if of and of in held and of not in trained}
        state.reserve([state.optimizer_entry(name, role_of(name), of) for name, of in new.items()])
        for name in sorted(held & tensors.keys()):
            # A 16-bit parameter that was saved wider had a master copy.
            own_width = state.entries[name].dtype.itemsize
            if own_width == 2 and tensors[name].dtype.itemsize > own_width:
                self._live.add_master(name)
        strangers = sorted({of for of in slots.values() if of in state.entries and of not in held})
        if self._optimizers and strangers:
            message = (
                f"the checkpoint has optimizer state for {listed(strangers)}, which this "
                "optimizer does not hold; to keep it, add their group before the load"
            )
            warnings.warn(message, ShardirWarning, stacklevel=2)

    def _make_room(self, name: str, of: str | None, stored: Stored, view: ShardedState) -> Shards:
        """Adds zeros to `view` for an unfused optimizer's tensor, and returns them.

        One of its parameter's shape is split as the update is. Any other, such as a factor of
        Adafactor, is replicated.
        """
        layout = Layout.replicated(view.mesh, stored.shape)
        shape = tuple(stored.shape)
        if shape and of in view.entries and view.entries[of].layout.shape == shape:
            layout = view.update_layout(of)
        zeros = torch.zeros((), dtype=stored.dtype).expand(stored.shape)
        shards = Shards.cut_from(zeros, self._world, layout).clone()
        view.include(Entry(name, "moment", None, (), layout, stored.dtype), shards.tensors)
        return shards

    def _shards(self, tensor: torch.Tensor, view: ShardedState) -> Shards:
        """Returns an optimizer's tensor as shards: its own if it is live, or else replicas."""
        if isinstance(tensor, LiveTensor) and ref_of(tensor).storage.best.layout.mesh == view.mesh:
            return shards_of(ref_of(tensor))
        whole = tensor.full_tensor() if isinstance(tensor, LiveTensor) else tensor.detach()
        layout = Layout.replicated(view.mesh, whole.shape)
        return Shards(self._world, layout, dict.fromkeys(self._world.ranks, whole))

    def _parameters_of(self, optimizer: torch.optim.Optimizer) -> dict[Any, str | None]:
        """Returns the names of an optimizer's parameters, by their keys in its `state_dict()`."""
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return {index: self._live.names.get(id(parameter)) for index, parameter in enumerate(held)}

    def _held_by(self, optimizers: Sequence[torch.optim.Optimizer]) -> set[str]:
        """Returns the names of the model's parameters that any of the optimizers holds."""
        return {name for each in optimizers for name in self._parameters_of(each).values() if name}


def _describe(class_name: str, state_dict: Mapping[str, Any]) -> str:
    """Returns text such as "Adagrad of 3 + 2 parameters", for an optimizer with two groups."""
    counts = (str(len(group["params"])) for group in state_dict.get("param_groups", ()))
    return f"{class_name} of {' + '.join(counts)} parameters"
