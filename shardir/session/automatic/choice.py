"""Deciding which of the modules that a script calls are models to distribute."""

from collections.abc import Set
from enum import Enum, auto

import torch
from torch.nn.parameter import is_lazy as awaits_shapes

from shardir.eager.live.tensor import LiveTensor, ref_of
from shardir.frontend.tracing.lazy import is_lazy
from shardir.interop.private.module_calls import uncompiled
from shardir.session.automatic.trained import instances_of
from shardir.session.own_loop.distribution import session_of

LARGE = 100_000_000
"""From this many parameters on, a model is distributed even if nothing trains it."""


class Verdict(Enum):
    TRAINED = auto()
    FROZEN = auto()
    """It is distributed for its size, or since it is lazy or a copy of a sharded model."""
    PART = auto()
    """It belongs to a model that is distributed already."""
    LEAVE = auto()
    """It runs as it is, with all that it calls."""
    LEAVE_THIS_TIME = auto()
    LOOK_INSIDE = auto()
    """Its own code runs as it is, and the modules that it calls are judged one by one."""


def judge(module: torch.nn.Module, trained: Set[int]) -> Verdict:
    """Returns what to do with a module that the script calls. `trained` has parameters' ids."""
    if session_of(module):
        return Verdict.LEAVE
    parameters = list(module.parameters())
    if any(map(awaits_shapes, parameters)):  # as those of `nn.LazyLinear` do until its first call
        return Verdict.LEAVE_THIS_TIME
    if parameters and all(map(_is_in_a_session, parameters)):
        return Verdict.PART
    if not parameters or not _can_be_distributed(module):
        return Verdict.LOOK_INSIDE
    if any(id(parameter) in trained for parameter in parameters):
        return Verdict.TRAINED
    is_large = sum(parameter.numel() for parameter in parameters) >= LARGE
    lacks_values = any(is_lazy(own) or isinstance(own, LiveTensor) for own in parameters)
    return Verdict.FROZEN if is_large or lacks_values else Verdict.LEAVE


def model_around(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the largest module that contains this one and can be distributed, or else this one.

    Trainers call the parts of a model, but those should share one mesh, and are saved as a whole.
    """
    built = (
        each
        for each in instances_of(torch.nn.Module)
        if isinstance(vars(each).get("_modules"), dict)
    )
    around = [model for model in built if any(part is module for part in model.modules())]
    return max(filter(_can_be_distributed, around), key=_count_of_modules, default=module)


def _can_be_distributed(module: torch.nn.Module) -> bool:
    parameters = list(module.parameters())
    if any(_is_in_a_session(own) or awaits_shapes(own) for own in parameters):
        return False
    is_on_one_device = len({own.device for own in parameters if not is_lazy(own)}) <= 1
    is_plain = not any(map(_must_stay, module.modules())) and uncompiled(module) is module
    return is_on_one_device and is_plain


def _must_stay(module: torch.nn.Module) -> bool:
    """Returns whether `distribute` would refuse this module, or its sparse gradients."""
    if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
        return module.sparse
    return isinstance(module, torch.nn.DataParallel | torch.jit.ScriptModule)


def _is_in_a_session(parameter: torch.Tensor) -> bool:
    return isinstance(parameter, LiveTensor) and ref_of(parameter).storage.on_write is not None


def _count_of_modules(model: torch.nn.Module) -> int:
    return len(list(model.modules()))
