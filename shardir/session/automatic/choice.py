"""Deciding which of the modules that a script calls are models to distribute."""

from collections.abc import Set
from enum import Enum, auto

import torch
from torch.nn.parameter import is_lazy as awaits_shapes

from shardir.eager.live.tensor import LiveTensor
from shardir.frontend.tracing.lazy import is_lazy
from shardir.session.automatic.trained import instances_of
from shardir.session.own_loop.distribution import session_of

LARGE = 100_000_000
"""From this many parameters on, a model is distributed even if nothing trains it."""


class Verdict(Enum):
    TRAINED = auto()
    FROZEN = auto()
    """It is distributed for its size, or because `lazy_init` has left it without values."""
    LEAVE = auto()
    """It runs as it is, with all that it calls."""
    LEAVE_THIS_TIME = auto()
    LOOK_INSIDE = auto()
    """Its own code runs as it is, and the modules that it calls are judged one by one."""


def judge(module: torch.nn.Module, trained: Set[int]) -> Verdict:
    """Returns what to do with a module that the script calls. `trained` has parameters' ids."""
    if session_of(module) or isinstance(module, torch.jit.ScriptModule):
        return Verdict.LEAVE
    parameters = list(module.parameters())
    if any(map(awaits_shapes, parameters)):  # as those of `nn.LazyLinear` do until its first call
        return Verdict.LEAVE_THIS_TIME
    are_live = [isinstance(parameter, LiveTensor) for parameter in parameters]
    if not parameters or any(are_live) or isinstance(module, torch.nn.DataParallel):
        return Verdict.LEAVE if parameters and all(are_live) else Verdict.LOOK_INSIDE
    if any(id(parameter) in trained for parameter in parameters):
        return Verdict.TRAINED
    is_large = sum(parameter.numel() for parameter in parameters) >= LARGE
    return Verdict.FROZEN if is_large or any(map(is_lazy, parameters)) else Verdict.LEAVE


def model_around(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the largest Hugging Face model that contains the module, or else the module.

    Trainers and `generate` call the parts of such a model, but save and load it as a whole.
    """
    models = (
        each for each in instances_of(torch.nn.Module) if hasattr(type(each), "save_pretrained")
    )
    built = (model for model in models if "_modules" in vars(model))
    around = [model for model in built if any(part is module for part in model.modules())]
    untouched = (
        model for model in around if not any(isinstance(x, LiveTensor) for x in model.parameters())
    )
    return max(untouched, key=lambda model: len(list(model.modules())), default=module)
