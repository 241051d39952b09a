"""Serving loops that were written for DDP: the wrapper is refused, and its methods are there."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from shardir.eager.live.tensor import LiveTensor
from shardir.support.errors import ShardirError

_WRAPPERS = frozenset(
    {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule"}
)
"""By name, since importing FSDP takes long."""


def refuse_wrappers_in(model: torch.nn.Module) -> None:
    """Raises if a module is wrapped in DDP or FSDP, and has any later wrapping raise too."""
    _refuse_later_wrappers()
    for module in model.modules():
        refuse_if_wrapper(module)


def refuse_if_wrapper(module: torch.nn.Module) -> None:
    """Raises if a module is a wrapper. `fully_shard` makes it one by changing its class."""
    if wrapper := _wrapper_name(type(module)):
        raise _refusal(wrapper)


def stand_in_for_wrapper(model: torch.nn.Module, local: bool) -> None:
    """Gives the model `no_sync`, and with `local` also `module`, unless it has its own."""
    if not hasattr(model, "no_sync"):
        vars(model)["no_sync"] = _NoSync()
    if local and not hasattr(model, "module"):
        vars(model)["module"] = _Unwrapped(model)


def drop_batch_norm_syncs(model: torch.nn.Module) -> None:
    """Has each `SyncBatchNorm` run as a plain one, whose statistics are global already."""
    for module in model.modules():
        if type(module).forward is torch.nn.SyncBatchNorm.forward:
            module.forward = _PlainBatchNorm(module)


@cache
def _refuse_later_wrappers() -> None:
    def on_registration(parent: torch.nn.Module, _name: str, child: torch.nn.Module | None) -> None:
        if child is None:
            return
        wrapper = _wrapper_name(type(parent))
        if wrapper and _is_distributed(child):
            raise _refusal(wrapper)

    register_module_module_registration_hook(on_registration)


def _is_distributed(module: torch.nn.Module) -> bool:
    return any(isinstance(parameter, LiveTensor) for parameter in module.parameters())


@lru_cache(maxsize=1024)
def _wrapper_name(kind: type) -> str | None:
    names = (base.__name__ for base in kind.__mro__ if base.__module__.startswith("torch."))
    return next((name for name in names if name in _WRAPPERS), None)


def _refusal(wrapper: str) -> ShardirError:
    return ShardirError(
        f"a model cannot be both distributed by shardir and wrapped in {wrapper}, since each would "
        "reduce the gradients; leave the wrapper out, and give Accelerator.prepare everything but "
        "the model. If the loader gives each rank its own rows, as a prepared one or one with a "
        "DistributedSampler does, pass distribute local=True"
    )


class _PlainBatchNorm:
    """The `forward` of a `SyncBatchNorm`, without its own communication."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        return torch.nn.BatchNorm1d.forward(self._module, input)


class _NoSync:
    """DDP's `no_sync`. It does nothing, as accumulated gradients are reduced when first read."""

    def __call__(self) -> AbstractContextManager[None]:
        return nullcontext()


class _Unwrapped:
    """The model, as `model.module`. It has no `module` in turn, so unwrapping comes to an end."""

    def __init__(self, model: torch.nn.Module) -> None:
        object.__setattr__(self, "_model", model)

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        return type(self._model)

    def __getattr__(self, name: str) -> Any:
        if name in ("module", "_model"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._model[key]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Returns the model's copy, or within a copy of the model a stand-in for that."""
        is_within = id(self._model) in memo
        model = copy.deepcopy(self._model, memo)
        return _Unwrapped(model) if is_within else model

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return copy.copy, (self._model,)

    def __repr__(self) -> str:
        return repr(self._model)
