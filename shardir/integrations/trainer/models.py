"""The models that a trainer has beside the one it trains: reference, reward and teachers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from shardir.frontend.tracing.lazy import is_lazy, materialize
from shardir.options.definitions import FOR_ANY_MODEL
from shardir.session.own_loop.distribution import session_of


def distribute_others(
    trainer: Any, distribute: Callable[..., object], options: Mapping[str, Any]
) -> None:
    """Distributes the trainer's other models, except any that shares modules with an earlier one.

    A reference model is like the trained one, so it gets all of its options. The rest may have any
    architecture, which a plan would not fit.
    """
    general = {name: value for name, value in options.items() if name in FOR_ANY_MODEL}
    taken = set(trainer.model.modules())
    for name, model in _models_of(trainer):
        if taken.isdisjoint(model.modules()) and not session_of(model):
            distribute(model, **(options if name == "ref_model" else general))
        taken.update(model.modules())


def materialize_attributes(trainer: Any) -> None:
    """Gives data to the trainer's own lazy tensors, such as the weights of GRPO's rewards."""
    attributes = vars(trainer)
    lazy = {name: value for name, value in attributes.items() if is_lazy(value)}
    real = materialize(list(lazy.values()))
    attributes.update(zip(lazy, real, strict=True))


def _models_of(trainer: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yields each model that an attribute holds or lists, with the attribute's name.

    Another module, such as a loss, counts only if it is lazy, since it could not run as it is.
    """
    for name, value in vars(trainer).items():
        items = value if isinstance(value, list | tuple) else [value]
        for item in items:
            if not isinstance(item, torch.nn.Module):
                continue
            is_model = name == "ref_model" or hasattr(item, "save_pretrained")
            if is_model or _has_lazy_tensors(item):
                yield name, item


def _has_lazy_tensors(module: torch.nn.Module) -> bool:
    return any(map(is_lazy, (*module.parameters(), *module.buffers())))
