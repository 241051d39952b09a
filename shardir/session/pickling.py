"""Pickling a model as it was before shardir replaced some of its methods."""

import copy
from collections import OrderedDict
from typing import Any

import torch


def keep_out_of_pickles(model: torch.nn.Module) -> None:
    """Has `torch.save(model)` hold only the model's own classes, as a weights-only load needs."""
    for module in model.modules():
        if any(map(is_ours, vars(module).values())):
            vars(module)["__getstate__"] = _GetState(module)


def is_ours(attribute: object) -> bool:
    """Returns whether shardir has put this attribute on a module, in the place of a method."""
    is_from_shardir = type(attribute).__module__.startswith("shardir.")
    return is_from_shardir and not isinstance(attribute, torch.Tensor)


class _GetState:
    """Takes the place of one module's `__getstate__`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def __call__(self) -> Any:
        state = type(self._module).__getstate__(self._module)
        return _State(state) if isinstance(state, dict) else state


class _State(dict[str, Any]):
    """A module's attributes, which pickle without the replaced methods.

    A deep copy keeps those, since it is as sharded as the original.
    """

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, (item for item in self.items() if not is_ours(item[1]))
