"""Knowing which parameters the script's optimizers hold."""

import gc
import weakref
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardir.interop.private.patching import replacing

T = TypeVar("T")


class Trained:
    """Follows all optimizers, and calls `on_change` when one is new or gets more parameters."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._optimizers = weakref.WeakSet(instances_of(Optimizer))

    def parameter_ids(self) -> set[int]:
        groups = (group for own in self._optimizers for group in getattr(own, "param_groups", ()))
        return {id(parameter) for group in groups for parameter in group["params"]}

    @contextmanager
    def following(self) -> Generator[None]:
        """Notes the optimizers of the block. No hook tells of one before its first step."""
        stock = Optimizer.add_param_group

        @wraps(stock)
        def add_param_group(optimizer: Optimizer, param_group: Any) -> None:
            stock(optimizer, param_group)
            self._note(optimizer)

        def before_step(optimizer: Optimizer, *_: object) -> None:
            if optimizer not in self._optimizers:  # it was copied or unpickled
                self._note(optimizer)

        with (
            replacing(Optimizer, "add_param_group", add_param_group),
            register_optimizer_step_pre_hook(before_step),
        ):
            yield

    def _note(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        self._on_change()


def instances_of(kind: type[T]) -> list[T]:
    """Returns all the objects of a class that exist."""
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]
