"""The scalar inputs of a step: read from the live optimizer, or else the program's defaults."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.convention import convention_of
from shardir.frontend.training.optimizers import hyperparameters_of, is_fusable
from shardir.support.errors import ShardirError

Groups = list[dict[str, float]]


class Hyperparameters:
    def __init__(self, module: ModuleOp | None, optimizer: torch.optim.Optimizer | None) -> None:
        self.optimizer = optimizer
        self._defaults: dict[int, dict[str, float]] = {}
        for item in convention_of(module).hyperparameters if module else ():
            self._defaults.setdefault(item.group, {})[item.name] = item.default
        self._with_momentum = {
            index for index, values in self._defaults.items() if values.get("momentum")
        }
        if optimizer is not None:
            self._require_fit(optimizer)
        self._structure = structure_of(optimizer)

    def follow(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Takes the groups of each SGD, Adam and AdamW as they are now, for a caller that fits its programs to them."""
        fusable = list(filter(is_fusable, optimizers))
        groups = [group for optimizer in fusable for group in optimizer.param_groups]
        joined: Any = SimpleNamespace(param_groups=groups) if fusable else None
        self.optimizer = fusable[0] if len(fusable) == 1 else joined
        self._defaults = dict(enumerate(map(hyperparameters_of, groups)))
        self._with_momentum = {
            index for index, values in self._defaults.items() if values.get("momentum")
        }
        self._structure = structure_of(self.optimizer)

    def current(self) -> Mapping[int, Mapping[str, float]]:
        if self.optimizer is None:
            return self._defaults
        self._require_same_structure(self.optimizer)
        self.optimizer._opt_called = True  # pyright: ignore[reportAttributeAccessIssue]  # or schedulers warn
        return dict(enumerate(map(hyperparameters_of, self.optimizer.param_groups)))

    def saved(self) -> Groups:
        """Also keeps the numbers that schedulers put into the groups, such as `initial_lr`."""
        if self.optimizer is None:
            return [
                dict(self._defaults.get(i, {})) for i in range(max(self._defaults, default=-1) + 1)
            ]
        groups = self.optimizer.param_groups
        return [
            {k: v for k, v in group.items() if type(v) is float} | hyperparameters_of(group)
            for group in groups
        ]

    def vet(self, saved: Groups) -> None:
        if saved and not all(
            index < len(saved) and self._can_run(index, saved[index]) for index in self._defaults
        ):
            raise ShardirError(
                "the checkpoint was saved with another optimizer or other parameter groups; "
                "pass weights_only=True to load the weights alone"
            )

    def restore(self, saved: Groups) -> None:
        for index, values in enumerate(saved):
            if index in self._defaults:
                self._defaults[index] = dict(values)
                if self.optimizer is not None:
                    _assign(self.optimizer.param_groups[index], values)

    def _can_run(self, index: int, values: Mapping[str, float]) -> bool:
        """A program that was exported without momentum has no buffer for it."""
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
                    f"the optimizer's parameter group {index} is missing, or not of the program's kind; "
                    "pass one that is built like the one that the program was exported with"
                )

    def _require_same_structure(self, optimizer: torch.optim.Optimizer) -> None:
        now = structure_of(optimizer)
        if now != self._structure and (
            len(now) != len(self._structure)
            or any(
                new[0] != old[0] or new[1] > old[1]
                for new, old in zip(now, self._structure, strict=True)
            )
        ):
            raise ShardirError(
                "the optimizer's groups or flags changed after the step was compiled, or its momentum left zero; "
                "a program can follow only the values of hyperparameters, so use parallelize, or export it again"
            )


def structure_of(optimizer: torch.optim.Optimizer | None) -> list[tuple[object, bool]]:
    """What the program has baked in for each group, and whether it needs a momentum buffer."""
    flags = ("maximize", "nesterov", "amsgrad", "decoupled_weight_decay")
    groups = optimizer.param_groups if optimizer else ()
    return [
        ((len(group["params"]), *map(group.get, flags)), bool(group.get("momentum")))
        for group in groups
    ]


def _assign(group: dict[str, Any], values: Mapping[str, float]) -> None:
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
