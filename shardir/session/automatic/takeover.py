"""Distributing each model at its first call."""

import logging
import os
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardir.frontend.tracing.lazy import is_lazy
from shardir.interop.private.autograd import is_in_backward, is_in_torch_func
from shardir.interop.private.module_calls import intercepting_calls, uncompiled
from shardir.interop.private.tracing import is_recording
from shardir.options.definitions import FOR_ANY_MODEL
from shardir.session.autograd.expectations import may_differentiate_twice
from shardir.session.automatic.choice import Verdict, judge, model_around
from shardir.session.automatic.trained import Trained
from shardir.session.own_loop.copies import ForwardOfCopy
from shardir.session.own_loop.distribution import forget_session, loop_of, session_of
from shardir.session.own_loop.forward import DistributedForward
from shardir.session.pickling import is_ours, keep_out_of_pickles

_REPLACED = "_shardir_replaced"

logger = logging.getLogger("shardir")


class _Inside(threading.local):
    """Whether this thread is within a call whose modules are not to be distributed."""

    is_set = False


_inside = _Inside()
_taken = WeakIdKeyDictionary()
"""The models that were distributed without being asked for."""
_watching: list["Takeover"] = []


class Takeover:
    """Judges each module that the script calls, and calls `distribute` on the models among them."""

    def __init__(self, distribute: Callable[..., object], options: Mapping[str, Any]) -> None:
        self.options = options
        self._distribute = distribute
        self._verdicts = WeakIdKeyDictionary()
        self._trained = Trained(self._verdicts.clear)
        self._pid = os.getpid()

    @contextmanager
    def watching(self) -> Generator[None]:
        _watching.append(self)
        try:
            with self._trained.following(), intercepting_calls(self._call):
                yield
        finally:
            _watching.remove(self)

    def take_over(self, model: torch.nn.Module) -> None:
        """Distributes a model now, whatever its size, unless a part of it is distributed already."""
        verdict = judge(model, self._trained.parameter_ids())
        if verdict in (Verdict.TRAINED, Verdict.FROZEN, Verdict.LEAVE) and not _is_copy(model):
            self._take_over(model, is_trained=verdict is not Verdict.FROZEN)

    def _call(self, stock: Any, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if _inside.is_set or not self._is_the_scripts_call():
            return stock(module, *args, **kwargs)
        arguments = [*args, *kwargs.values()]
        _inside.is_set = True
        token = may_differentiate_twice.set(any(map(_wants_its_gradient, arguments)))
        try:
            verdict = self._verdicts.get(module)
            if verdict is None and arguments:  # reading a parametrized weight is a call without
                verdict = self._decide(module)
            _inside.is_set = verdict not in (Verdict.LOOK_INSIDE, None)
            return stock(module, *args, **kwargs)
        finally:
            may_differentiate_twice.reset(token)
            _inside.is_set = False

    def _is_the_scripts_call(self) -> bool:
        """Returns False in a trace, a transform, a recomputation and a loader's process."""
        is_nested = is_recording() or is_in_torch_func() or torch.jit.is_tracing()
        is_nested = is_nested or is_in_backward()
        return not is_nested and os.getpid() == self._pid

    def _decide(self, called: torch.nn.Module) -> Verdict:
        if isinstance(called, torch.jit.ScriptModule):
            return Verdict.LEAVE
        module = uncompiled(called)
        trained = self._trained.parameter_ids()
        verdict = judge(module, trained)
        if verdict in (Verdict.TRAINED, Verdict.FROZEN) and not _is_copy(module):
            model = model_around(module)
            self._take_over(model, is_trained=judge(model, trained) is Verdict.TRAINED)
            verdict = judge(module, trained)
        if verdict is Verdict.PART and not _compile_calls_of(module):
            verdict = Verdict.LOOK_INSIDE
        if verdict is not Verdict.LEAVE_THIS_TIME:
            self._verdicts[called] = verdict
        return verdict

    def _take_over(self, model: torch.nn.Module, is_trained: bool) -> None:
        general = (*FOR_ANY_MODEL, "mesh")
        options = {name: x for name, x in self.options.items() if is_trained or name in general}
        devices = (parameter.device for parameter in model.parameters() if not is_lazy(parameter))
        before = [dict(vars(module)) for module in model.modules()]
        with torch.inference_mode(False):  # the first call may be one of a validation
            self._distribute(model, **{"device": next(devices, None), **options})
        _taken[model] = None
        self._verdicts.clear()
        for module, attributes in zip(model.modules(), before, strict=True):
            _note_replaced(module, attributes)
        logger.warning("shardir: %s", _announcement(model, is_trained, options))


@contextmanager
def leaving_models_alone() -> Generator[None]:
    """Keeps the models that the block calls on one device, as a reference must be."""
    before, _inside.is_set = _inside.is_set, True
    try:
        yield
    finally:
        _inside.is_set = before


def take_over_early(model: object) -> None:
    """Distributes a model that is to be saved or loaded before the call that would have done so."""
    if _watching and isinstance(model, torch.nn.Module) and not session_of(model):
        _watching[-1].take_over(model)


def give_back(model: object) -> None:
    """Undoes the takeover of a model and of its parts, since the script now says what it wants."""
    if not _taken or not isinstance(model, torch.nn.Module):
        return
    for taken in [module for module in model.modules() if module in _taken]:
        del _taken[taken]
        forget_session(taken)
        for module in taken.modules():
            attributes = vars(module)
            replaced = attributes.pop(_REPLACED, {})
            for name in [name for name, value in attributes.items() if is_ours(value)]:
                del attributes[name]
            attributes.update(replaced)


def _wants_its_gradient(argument: object) -> bool:
    """Returns whether the script has marked a tensor with `requires_grad_()` to differentiate by."""
    if not isinstance(argument, torch.Tensor) or isinstance(argument, torch.nn.Parameter):
        return False
    return argument.requires_grad and argument.is_leaf


def _is_copy(module: torch.nn.Module) -> bool:
    """Returns whether it is a deep copy of a distributed model, and so distributes itself."""
    return isinstance(vars(module).get("forward"), ForwardOfCopy)


def _compile_calls_of(part: torch.nn.Module) -> bool:
    """Has a part of a model that was taken over run as programs. Returns whether it is such."""
    owners = (model for model in _taken if any(module is part for module in model.modules()))
    if (loop := loop_of(next(owners, None))) is None:
        return False
    if not is_ours(vars(part).get("forward")):
        before = dict(vars(part))
        part.forward = DistributedForward(part, loop)
        keep_out_of_pickles(part)
        _note_replaced(part, before)
    return True


class _Replaced(dict[str, Any]):
    """A module's own attributes that shardir's have replaced. Pickles leave it out, like those."""


def _note_replaced(module: torch.nn.Module, before: Mapping[str, Any]) -> None:
    now = vars(module)
    if replaced := {
        name: value
        for name, value in before.items()
        if now.get(name) is not value and not is_ours(value)
    }:
        now[_REPLACED] = _Replaced(replaced | now.get(_REPLACED, {}))


def _announcement(model: torch.nn.Module, is_trained: bool, options: Mapping[str, Any]) -> str:
    session = session_of(model)
    assert session
    count = sum(parameter.numel() for parameter in model.parameters())
    given = "".join(
        f", {name}={value!r}" for name, value in options.items() if name not in ("mesh", "device")
    )
    ranks = len(session.world.ranks)
    mesh = (
        f"<{session.state.mesh.notation}>"
        if options.get("mesh")
        else f"{ranks} rank{'s' * (ranks > 1)}"
    )
    return (
        f"sharded {type(model).__name__} ({count:,} parameters{'' if is_trained else ', frozen'}) "
        f"over {mesh} on {session.world.device.type}{given}"
    )
