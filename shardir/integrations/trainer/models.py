"""The models that a trainer has beside the one it trains: reference, reward and teacher models."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shardir.api.distribute import distribute, distributed
from shardir.dialects.dist.mesh import Mesh
from shardir.frontend.tracing.lazy import is_lazy, materialize

_FOR_ANY_MODEL = ("backend", "cluster", "device", "rng", "timeout", "zero", "zero_group")
"""The options that hold for a model of any architecture, and leave its numbers as they are."""


def distribute_others(trainer: Any, mesh: Mesh, options: Mapping[str, Any]) -> None:
    """A reference model is like the trained one, so it gets all of its options."""
    general = {name: value for name, value in options.items() if name in _FOR_ANY_MODEL}
    taken = set(trainer.model.modules())
    for name, model in _models_of(trainer):
        if taken.isdisjoint(model.modules()) and not distributed(model):
            distribute(model, mesh, **(options if name == "ref_model" else general))
        taken.update(model.modules())


def materialize_attributes(trainer: Any) -> None:
    """Gives data to the tensors that a constructor made under `lazy_init`, such as the weights of GRPO's rewards."""
    names = [name for name, value in vars(trainer).items() if is_lazy(value)]
    vars(trainer).update(
        zip(names, materialize([vars(trainer)[name] for name in names]), strict=True)
    )


def _models_of(trainer: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    """Other modules, such as a loss, stay as they are unless they have no data yet."""
    for name, value in vars(trainer).items():
        for item in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(item, torch.nn.Module):
                continue
            is_model = name == "ref_model" or hasattr(item, "save_pretrained")
            if is_model or any(map(is_lazy, (*item.parameters(), *item.buffers()))):
                yield name, item
