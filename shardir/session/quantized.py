"""State dicts of a quantized model, between its library's form and the parts that are sharded."""

from collections.abc import Mapping
from typing import Any

import torch

from shardir.frontend.tracing.model_tensors import ModelTensor
from shardir.interop.private.subclasses import rewrapped
from shardir.interop.private.tracing import ordinary
from shardir.interop.quantized import parts_in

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
    tensors = dict(state_dict)
    for part in parts.values():
        for name in (part.name, *part.aliases):
            for key, held in parts_in(state_dict, name).items():
                tensors.pop(key, None)
                tensors |= held
    for part in parts.values():
        for name in (part.name, *part.aliases):
            if getattr(tensors.get(name), "shape", None) == part.tensor.shape:
                tensors[name] = tensors[name].reshape(part.shape)
    return tensors
