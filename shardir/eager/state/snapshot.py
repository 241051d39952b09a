"""The quick check, before each step, that the loop has replaced no tensor."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch

from shardir.eager.live.tensor import LiveTensor
from shardir.frontend.tracing.model_tensors import ModelTensor
from shardir.interop.private.modules import TABLES, dict_versions


class ContainerSnapshot:
    """Remembers the dicts and lists that lead from a model and its optimizers to their storages.

    They are the modules' tables, the optimizers' groups and state, and each live tensor's own
    attributes, which change when its `.data` is assigned.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        tensors: Sequence[ModelTensor],
    ) -> None:
        self._optimizers = optimizers
        tables = [vars(module)[table] for module in model.modules() for table in TABLES]
        tables += [tensor.part.table for tensor in tensors if tensor.part]
        states = [entries for optimizer in optimizers for entries in optimizer.state.values()]
        held = chain((tensor.tensor for tensor in tensors), *map(dict.values, states))
        attributes = [vars(tensor) for tensor in held if isinstance(tensor, LiveTensor)]
        self._dicts: list[dict[Any, Any]] = [*tables, *states, *attributes]
        self._versions = dict_versions(self._all_dicts())
        self._members = self._current_members()

    def are_unchanged(self) -> bool:
        """Returns whether all the containers still hold the same objects."""
        return (
            dict_versions(self._all_dicts()) == self._versions
            and self._current_members() == self._members
        )

    def _all_dicts(self) -> Iterable[dict[Any, Any]]:
        # `load_state_dict` gives an optimizer a new `state`, so that is looked up each time.
        return chain(self._dicts, (optimizer.state for optimizer in self._optimizers))

    def _current_members(self) -> list[list[int]]:
        return [
            list(map(id, group["params"]))
            for optimizer in self._optimizers
            for group in optimizer.param_groups
        ]
