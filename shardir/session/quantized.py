"""State dicts of a quantized model, between its library's form and the parts that are sharded."""

from collections.abc import Mapping
from typing import Any

import torch

from shardir.dialects.dist.origin import enclosing_modules
from shardir.frontend.tracing.model_tensors import ModelTensor
from shardir.interop.private.subclasses import rewrapped
from shardir.interop.private.tracing import ordinary
from shardir.interop.quantized import parts_in, saved_name

Tensors = Mapping[str, torch.Tensor]


def in_librarys_form(
    weights: Tensors, parts: Mapping[str, ModelTensor], model: torch.nn.Module
) -> dict[str, torch.Tensor]:
    """Returns whole `weights`, with the quantized ones as `model.state_dict()` has them. Collective."""
    of_parts = {name for part in parts.values() for name in (part.name, *part.aliases)}
    return {
        key: weights[key]
        if key in weights and key not in of_parts
        else rewrapped(tensor, lambda plain: ordinary(plain).clone())
        for key, tensor in model.state_dict().items()
    }


def in_parts(state_dict: Any, parts: Mapping[str, ModelTensor]) -> Any:
    """Returns a state dict with its quantized weights as the state has them."""
    if not isinstance(state_dict, Mapping):
        return state_dict  # only rank 0's counts, and is checked
    names = {name: part for part in parts.values() for name in (part.name, *part.aliases)}
    given = _renamed(state_dict, {saved_name(name): name for name in names})
    tensors = dict(given)
    for name in names:
        for key, held in parts_in(given, name).items():
            tensors.pop(key, None)
            tensors |= held
    for name, part in names.items():
        if getattr(tensors.get(name), "shape", None) == part.tensor.shape:
            tensors[name] = tensors[name].reshape(part.shape)
    return tensors


def _renamed(state_dict: Tensors, new_names: Mapping[str, str]) -> dict[str, torch.Tensor]:
    """Returns a state dict with new names for some weights, also in the keys that begin with them."""

    def new_key(key: str) -> str:
        old = next((each for each in enclosing_modules(key) if each in new_names), None)
        return key if old is None else new_names[old] + key.removeprefix(old)

    return {new_key(str(key)): tensor for key, tensor in state_dict.items()}
