"""Checkpoints of a live model: the state grows by what they hold, and any optimizer's own state goes with them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardir.checkpoint.chunks import Stored
from shardir.checkpoint.hooks import CheckpointHooks, Record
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


class LiveHooks(CheckpointHooks):
    """The state of SGD, Adam and AdamW is part of the sharded state. Any other optimizer is saved as its
    `state_dict()`: the tensors as further slots, and the rest in the record, under "optimizers".
    """

    def __init__(
        self,
        live: LiveState,
        optimizers: Sequence[torch.optim.Optimizer],
        trained_only: bool = False,
    ) -> None:
        """`trained_only` leaves out the parameters that no optimizer holds, such as the base of an adapter."""
        self._trained_only = trained_only
        self._live, self._world, self._all = live, live.bindings.world, optimizers
        self._others = [optimizer for optimizer in optimizers if not is_fusable(optimizer)]
        self._loaded: list[Any] = []

    def details(self) -> dict[str, object]:
        return self._live.bindings.log.details()

    def before_save(self, state: ShardedState, record: Record) -> ShardedState:
        view = self._view(state)
        if self._others:
            record["optimizers"] = [
                self.add_state_of(optimizer, view) for optimizer in self._others
            ]
        return view

    def add_state_of(self, optimizer: torch.optim.Optimizer, view: ShardedState) -> Record:
        """Puts the optimizer's tensors into `view`, and returns the rest."""
        try:
            tensors, tree = trees.flatten(optimizer.state_dict())
        except ShardirError as error:
            cause = error.message.rpartition(", ")[2]
            raise ShardirError(
                f"the state of {type(optimizer).__name__} may hold only tensors, numbers, strings and containers of "
                f"those, {cause}, since a load never runs code"
            ) from None
        parameters, names = self._parameters_of(optimizer), []
        for tensor, path in zip(tensors, trees.paths(tree), strict=True):
            of = parameters.get(path[1]) if len(path) > 2 and path[0] == "state" else None
            name = ".".join(map(str, (of, *path[2:]) if of else ("optimizer", *path)))
            while (
                name in view.entries
            ):  # a wrapper's state may include that of the optimizer inside it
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
        saved = record.get("optimizers", []) if self._all else []
        self._require_same_optimizers(saved, record)
        others = {name for own in record.get("optimizers", []) for name in own["tensors"]}
        self._grow(
            state, {name: of for name, of in record["slots"].items() if name not in others}, tensors
        )
        view = self._view(state)
        for own in saved:
            room = [
                self._room(name, record["slots"][name], tensors[name], view)
                for name in own["tensors"]
            ]
            self._loaded.append(room)
        return view

    def after_load(self, record: Record | None) -> None:
        self._live.bindings.log.clear()
        if record is None:
            return
        self._live.show_slots(filter(None, record["slots"].values()))
        for optimizer, own, room in zip(
            self._others, record.get("optimizers", ()), self._loaded, strict=False
        ):
            values = (
                x.first.cpu() if n in own["on_cpu"] else as_tensor(x)
                for n, x in zip(own["tensors"], room, strict=True)
            )
            optimizer.load_state_dict(trees.unflatten(own["tree"], values))

    def _view(self, state: ShardedState) -> ShardedState:
        """Without the slots of optimizers that are not part of this call."""
        held = self._held_by([optimizer for optimizer in self._all if is_fusable(optimizer)])
        left_out = [slot.name for slot in state.slots if slot.best.of and slot.best.of not in held]
        if self._trained_only:
            trained = self._held_by(self._all)
            parameters = (
                weight for weight in state.weights if weight.entries[-1].role == "parameter"
            )
            left_out += [
                entry.name
                for weight in parameters
                if weight.name not in trained
                for entry in weight.entries
            ]
        return state.view(without=left_out)

    def _require_same_optimizers(self, saved: Sequence[Record], record: Record) -> None:
        def describe(name: str, groups: Sequence[Any]) -> str:
            return (
                f"{name} of {' + '.join(str(len(group['params'])) for group in groups)} parameters"
            )

        dicts = (trees.unflatten(own["tree"], own["tensors"]) for own in saved)
        theirs = [
            describe(own["class"], d.get("param_groups", ()))
            for own, d in zip(saved, dicts, strict=True)
        ]
        ours = [
            describe(type(other).__name__, other.state_dict().get("param_groups", ()))
            for other in self._others
        ]
        if theirs != ours and (saved or record["hyperparameters"]):
            raise ShardirError(
                f"the checkpoint was saved with another optimizer ({', '.join(theirs) or 'SGD, Adam or AdamW'}, and "
                f"not {', '.join(ours) or 'SGD, Adam or AdamW'}); pass weights_only=True to load the weights alone"
            )

    def _grow(
        self, state: ShardedState, slots: Mapping[str, str | None], tensors: Mapping[str, Stored]
    ) -> None:
        """Makes room for parameters that no program has trained yet, such as those of a layer that is frozen now."""
        held = self._held_by(self._all)
        trained = {slot.best.of for slot in state.slots}
        new = {name: of for name, of in slots.items() if of and of in held and of not in trained}
        state.reserve([state.optimizer_entry(name, role_of(name), of) for name, of in new.items()])
        for name in sorted(held & tensors.keys()):
            if tensors[name].dtype.itemsize > state.entries[name].dtype.itemsize == 2:
                self._live.add_master(name)
        if self._all and (
            strangers := sorted(
                {of for of in slots.values() if of in state.entries and of not in held}
            )
        ):
            message = f"the checkpoint has optimizer state for {listed(strangers)}, which this optimizer does not hold"
            warnings.warn(
                f"{message}; to keep it, add their group before the load",
                ShardirWarning,
                stacklevel=2,
            )

    def _room(self, name: str, of: str | None, stored: Stored, view: ShardedState) -> Shards:
        """A tensor of its parameter's shape is split as the update is. Any other, such as a factor, is replicated."""
        layout = Layout.replicated(view.mesh, stored.shape)
        if (
            of in view.entries
            and stored.shape
            and view.entries[of].layout.shape == tuple(stored.shape)
        ):
            layout = view.update_layout(of)
        zeros = torch.zeros((), dtype=stored.dtype).expand(stored.shape)
        shards = Shards.cut_from(zeros, self._world, layout).clone()
        view.include(Entry(name, "moment", None, (), layout, stored.dtype), shards.tensors)
        return shards

    def _shards(self, tensor: torch.Tensor, view: ShardedState) -> Shards:
        if isinstance(tensor, LiveTensor) and ref_of(tensor).storage.best.layout.mesh == view.mesh:
            return shards_of(ref_of(tensor))
        whole = tensor.full_tensor() if isinstance(tensor, LiveTensor) else tensor.detach()
        return Shards(
            self._world,
            Layout.replicated(view.mesh, whole.shape),
            dict.fromkeys(self._world.ranks, whole),
        )

    def _parameters_of(self, optimizer: torch.optim.Optimizer) -> dict[Any, str | None]:
        """By their keys in its `state_dict()`."""
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        return {index: self._live.names.get(id(parameter)) for index, parameter in enumerate(held)}

    def _held_by(self, optimizers: Sequence[torch.optim.Optimizer]) -> set[str]:
        return {
            name
            for optimizer in optimizers
            for name in self._parameters_of(optimizer).values()
            if name
        }
