"""Keeping a model's parameters and buffers, and a step's state, one and the same."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from shardir.dialects.dist.layout import Layout
from shardir.eager.live.storage import Ref
from shardir.eager.live.tensor import LiveTensor, make_live, ref_of
from shardir.eager.state.bindings import Bindings
from shardir.frontend.tracing.model_tensors import ModelTensor
from shardir.runtime.sharded_state import Entry, Variable, listed
from shardir.support.errors import ShardirError


class ModelChanges(NamedTuple):
    gone: list[str]
    """Variables that the model no longer has, or has with another shape, dtype or ties."""
    unbound: list[ModelTensor]
    """Tensors that the loop has added or replaced."""


class LiveModel:
    def __init__(self, bindings: Bindings, tensors: Sequence[ModelTensor]) -> None:
        """The state holds the values of `tensors` already, so they become live with no copy."""
        self._bindings, self._state = bindings, bindings.state
        self._dtypes: dict[str, torch.dtype] = {}
        variables = self._variables()
        for tensor in tensors:
            self._bind(tensor, variables[tensor.name])

    def changes(self, tensors: Sequence[ModelTensor]) -> ModelChanges:
        by_name = {tensor.name: tensor for tensor in tensors}
        gone = [
            name
            for name, variable in self._variables().items()
            if not self._fits(variable, by_name.get(name))
        ]
        unbound = [
            t for t in tensors if t.name in gone or not self._bindings.is_bound(t.tensor, t.name)
        ]
        if on_meta := [tensor.name for tensor in unbound if tensor.tensor.is_meta]:
            raise ShardirError(
                f"{listed(on_meta)} is on the meta device, so it has no values to train with"
            )
        return ModelChanges(gone, unbound)

    def take(self, changes: ModelChanges) -> None:
        """Makes the state follow the model. Collective."""
        leaving = [
            entry.name
            for entry in self._state.entries.values()
            if (entry.of or entry.name) in changes.gone
        ]
        self._bindings.release([*leaving, *(tensor.name for tensor in changes.unbound)])
        self._state.remove(leaving)
        self._state.reserve(
            [self._entry(t) for t in changes.unbound if t.name not in self._state.entries]
        )
        variables = self._variables()
        for tensor in changes.unbound:
            self._bindings.copy_in(variables[tensor.name], tensor.tensor)
            self._bind(tensor, variables[tensor.name])

    def _variables(self) -> Mapping[str, Variable]:
        return {
            variable.name: variable for variable in (*self._state.weights, *self._state.constants)
        }

    def _fits(self, variable: Variable, tensor: ModelTensor | None) -> bool:
        if tensor is None:
            return False
        kept = (
            variable.names,
            variable.entries[-1].role,
            variable.shape,
            self._dtypes[variable.name],
        )
        return kept == (
            (tensor.name, *tensor.aliases),
            tensor.role,
            tensor.tensor.shape,
            tensor.tensor.dtype,
        )

    def _entry(self, tensor: ModelTensor) -> Entry:
        """A weight that was only renamed, as pruning does, stays as split as it was."""
        mesh, value = self._state.mesh, tensor.tensor
        layout = Layout.replicated(mesh, value.shape)
        if (
            isinstance(value, LiveTensor)
            and not ref_of(value).views
            and ref_of(value).storage.best.layout.mesh == mesh
        ):
            layout = ref_of(value).storage.best.layout
        dtype = (
            ref_of(value).storage.precise_dtype if isinstance(value, LiveTensor) else value.dtype
        )
        return Entry(tensor.name, tensor.role, None, tuple(tensor.aliases), layout, dtype)

    def _bind(self, tensor: ModelTensor, variable: Variable) -> None:
        """A live tensor keeps its storage, so that its aliases follow the state from now on."""
        value = tensor.tensor
        storage = (
            ref_of(value).storage
            if isinstance(value, LiveTensor) and not ref_of(value).views
            else None
        )
        if storage and self._bindings.has(storage):  # it was assigned to another variable as well
            storage = None
        if (
            storage and storage.world.device != self._bindings.world.device
        ):  # its aliases stay on their device
            storage = None
        self._dtypes[tensor.name] = value.dtype
        make_live(value, Ref.to_all_of(self._bindings.bind(variable, storage, value.dtype)))
