"""The scalar inputs of a step: read from the live optimizer, or else the program's defaults."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.convention import convention_of
from shardir.frontend.training.optimizers import hyperparameters_of, is_fusable
from shardir.interop.private.optimizers import mark_as_stepped
from shardir.support.errors import ShardirError

Groups = list[dict[str, float]]
"""The hyperparameters of each parameter group, as a checkpoint stores them."""

_FLAGS = ("maximize", "nesterov", "amsgrad", "decoupled_weight_decay")


class GroupStructure(NamedTuple):
    """What a program assumes about a parameter group, and so cannot follow."""

    size_and_flags: tuple[object, ...]
    has_momentum: bool

    def can_run(self, other: "GroupStructure") -> bool:
        """Returns whether a program for this group also serves `other`. Momentum may drop to 0."""
        lacks_buffer = other.has_momentum and not self.has_momentum
        return other.size_and_flags == self.size_and_flags and not lacks_buffer


class Hyperparameters:
    """Gives each run its learning rates and other scalars, by parameter group.

    They are read anew for each run, so a scheduler needs no recompile.
    """

    def __init__(self, module: ModuleOp | None, optimizer: torch.optim.Optimizer | None) -> None:
        self.optimizer = optimizer
        self._defaults: dict[int, dict[str, float]] = {}
        for item in convention_of(module).hyperparameters if module else ():
            self._defaults.setdefault(item.group, {})[item.name] = item.default
        self._with_momentum = _groups_with_momentum(self._defaults)
        if optimizer is not None:
            self._require_fit(optimizer)
        self._structure = structure_of(optimizer)

    def follow(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Takes the groups of each SGD, Adam and AdamW as they are now, numbered in one sequence.

        It is for a caller that compiles new programs when the groups change.
        """
        fusable = list(filter(is_fusable, optimizers))
        groups = [group for optimizer in fusable for group in optimizer.param_groups]
        joined: Any = SimpleNamespace(param_groups=groups) if fusable else None
        self.optimizer = fusable[0] if len(fusable) == 1 else joined
        self._defaults = dict(enumerate(map(hyperparameters_of, groups)))
        self._with_momentum = _groups_with_momentum(self._defaults)
        self._structure = structure_of(self.optimizer)

    def current(self) -> Mapping[int, Mapping[str, float]]:
        """Returns the values for a run, and tells schedulers that the optimizer has stepped."""
        if self.optimizer is None:
            return self._defaults
        self._require_same_structure(self.optimizer)
        mark_as_stepped(self.optimizer)
        return dict(enumerate(map(hyperparameters_of, self.optimizer.param_groups)))

    def saved(self) -> Groups:
        """Returns the values for a checkpoint.

        They include those that schedulers add, such as `initial_lr`.
        """
        if self.optimizer is None:
            count = max(self._defaults, default=-1) + 1
            return [dict(self._defaults.get(index, {})) for index in range(count)]
        return [
            _floats_in(group) | hyperparameters_of(group) for group in self.optimizer.param_groups
        ]

    def vet(self, saved: Groups) -> None:
        """Raises if the program cannot run with a checkpoint's values."""
        fits = all(
            index < len(saved) and self._can_run(index, saved[index]) for index in self._defaults
        )
        if saved and not fits:
            raise ShardirError(
                "the checkpoint was saved with another optimizer or other parameter groups; "
                "pass weights_only=True to load the weights alone"
            )

    def restore(self, saved: Groups) -> None:
        """Puts a checkpoint's values into the defaults, and into the optimizer if there is one."""
        for index, values in enumerate(saved):
            if index in self._defaults:
                self._defaults[index] = dict(values)
                if self.optimizer is not None:
                    _assign(self.optimizer.param_groups[index], values)

    def _can_run(self, index: int, values: Mapping[str, float]) -> bool:
        """Returns whether the program can update a group with `values`.

        One that was exported without momentum has no buffer for it.
        """
        has_all = self._defaults[index].keys() <= values.keys()
        return has_all and (index in self._with_momentum or not values.get("momentum"))

    def _require_fit(self, optimizer: torch.optim.Optimizer) -> None:
        if not is_fusable(optimizer):
            raise ShardirError(
                f"the optimizer {type(optimizer).__name__} is not supported here; use parallelize"
            )
        if not self._defaults:
            raise ShardirError(
                "the program has no hyperparameters, so it takes no optimizer; export it with one"
            )
        groups = optimizer.param_groups
        for index in self._defaults:
            live = hyperparameters_of(groups[index]) if index < len(groups) else {}
            if not self._can_run(index, live):
                raise ShardirError(
                    f"the optimizer's parameter group {index} is missing, or not of the program's "
                    "kind; pass one that is built like the one that the program was exported with"
                )

    def _require_same_structure(self, optimizer: torch.optim.Optimizer) -> None:
        now = structure_of(optimizer)
        if now == self._structure:
            return
        has_same_groups = len(now) == len(self._structure)
        if not (has_same_groups and all(map(GroupStructure.can_run, self._structure, now))):
            raise ShardirError(
                "the optimizer's groups or flags changed after the step was compiled, or its "
                "momentum left zero; a program can follow only the values of hyperparameters, so "
                "use parallelize, or export it again"
            )


def structure_of(optimizer: torch.optim.Optimizer | None) -> list[GroupStructure]:
    """Returns what a program assumes about each of the optimizer's groups."""
    groups = optimizer.param_groups if optimizer else ()
    return [
        GroupStructure((len(group["params"]), *map(group.get, _FLAGS)), bool(group.get("momentum")))
        for group in groups
    ]


def _groups_with_momentum(groups: Mapping[int, Mapping[str, float]]) -> set[int]:
    return {index for index, values in groups.items() if values.get("momentum")}


def _floats_in(group: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in group.items() if type(value) is float}


def _assign(group: dict[str, Any], values: Mapping[str, float]) -> None:
    """Writes saved values into a parameter group. A tensor, such as `lr`, is filled in place."""
    for name, value in values.items():
        if isinstance(group.get(name), torch.Tensor):
            group[name].fill_(value)
        elif name not in ("beta1", "beta2"):
            group[name] = value
    if "betas" in group:
        group["betas"] = (
            values.get("beta1", group["betas"][0]),
            values.get("beta2", group["betas"][1]),
        )
