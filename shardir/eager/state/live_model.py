"""Keeping a model's parameters and buffers, and a step's state, one and the same."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from shardir.dialects.dist.layout import Layout
from shardir.eager.live.storage import Ref
from shardir.eager.live.tensor import LiveTensor, make_live, ref_of
from shardir.eager.state.bindings import Bindings
from shardir.frontend.tracing.model_tensors import ModelTensor
from shardir.interop.private.bitsandbytes_parameters import accept_wrappers
from shardir.interop.private.subclasses import rewrapped
from shardir.interop.private.swapping import become
from shardir.runtime.sharded_state import Entry, Variable, listed
from shardir.support.errors import ShardirError


class ModelChanges(NamedTuple):
    """How the loop has changed a model's tensors since the state last followed it."""

    gone: list[str]
    """Variables that the model no longer has, or has with another shape, dtype or ties."""
    unbound: list[ModelTensor]
    """Tensors that the loop has added or replaced."""


class LiveModel:
    """Finds the tensors that the loop has added, replaced or removed, and takes them in."""

    def __init__(self, bindings: Bindings, tensors: Sequence[ModelTensor]) -> None:
        """Makes `tensors` live, with no copy: the state holds their values already."""
        self._bindings = bindings
        self._state = bindings.state
        self._dtypes: dict[str, torch.dtype] = {}
        variables = self._variables()
        for tensor in tensors:
            self._bind(tensor, variables[tensor.name])
        _follow_parts(tensors)

    def changes(self, tensors: Sequence[ModelTensor]) -> ModelChanges:
        """Returns how the model's present `tensors` differ from the state."""
        by_name = {tensor.name: tensor for tensor in tensors}
        variables = self._variables()
        gone = [name for name in variables if not self._fits(variables[name], by_name.get(name))]
        unbound = [
            tensor
            for tensor in tensors
            if tensor.name in gone or not self._bindings.is_bound(tensor.tensor, tensor.name)
        ]
        if on_meta := [tensor.name for tensor in unbound if tensor.tensor.is_meta]:
            raise ShardirError(
                f"{listed(on_meta)} is on the meta device, so it has no values to train with"
            )
        return ModelChanges(gone, unbound)

    def take(self, changes: ModelChanges) -> None:
        """Makes the state follow the model. Collective."""
        entries = self._state.entries.values()
        leaving = [entry.name for entry in entries if (entry.of or entry.name) in changes.gone]
        self._bindings.release([*leaving, *(tensor.name for tensor in changes.unbound)])
        self._state.remove(leaving)
        new = [tensor for tensor in changes.unbound if tensor.name not in self._state.entries]
        self._state.reserve(list(map(self._entry, new)))
        variables = self._variables()
        for tensor in changes.unbound:
            self._bindings.copy_in(variables[tensor.name], tensor.in_shape)
            self._bind(tensor, variables[tensor.name])
        _follow_parts(changes.unbound)

    def _variables(self) -> Mapping[str, Variable]:
        variables = (*self._state.weights, *self._state.constants)
        return {variable.name: variable for variable in variables}

    def _fits(self, variable: Variable, tensor: ModelTensor | None) -> bool:
        """Returns whether the programs that use `variable` can run with `tensor` in its place."""
        return (
            tensor is not None
            and variable.names == (tensor.name, *tensor.aliases)
            and variable.entries[-1].role == tensor.role
            and variable.shape == tensor.shape
            and self._dtypes[variable.name] == tensor.tensor.dtype
        )

    def _entry(self, tensor: ModelTensor) -> Entry:
        """Returns the entry for a new tensor, which is replicated.

        A weight that was only renamed, as pruning does, stays as split as it was.
        """
        value = tensor.in_shape
        layout = Layout.replicated(self._state.mesh, value.shape)
        dtype = value.dtype
        if isinstance(value, LiveTensor):
            ref = ref_of(value)
            dtype = ref.storage.precise_dtype
            if not ref.views and ref.storage.best.layout.mesh == self._state.mesh:
                layout = ref.storage.best.layout
        return Entry(tensor.name, tensor.role, None, tuple(tensor.aliases), layout, dtype)

    def _bind(self, tensor: ModelTensor, variable: Variable) -> None:
        """Makes a tensor stand for a variable that already has its value."""
        value = tensor.tensor
        self._dtypes[tensor.name] = value.dtype
        storage = self._bindings.bind(variable, self._bindings.reusable_storage(value), value.dtype)
        make_live(value, Ref.reshaping(storage, tuple(value.shape)))


def _follow_parts(tensors: Sequence[ModelTensor]) -> None:
    """Has each quantized weight report the device that its parts have moved to."""
    weights = {id(tensor.weight): tensor for tensor in tensors if tensor.weight is not None}
    if weights:
        accept_wrappers()
    for tensor in weights.values():
        if tensor.weight is not None and tensor.weight.device != tensor.tensor.device:
            become(tensor.weight, rewrapped(tensor.weight, lambda part: part))
