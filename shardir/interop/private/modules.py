"""Where `torch.nn` keeps the state of modules, parameters and hooks."""

import os
from collections.abc import Iterable
from typing import Any

import torch

_C: Any = torch._C
_module: Any = torch.nn.modules.module

TABLES = ("_modules", "_parameters", "_buffers")
"""The dicts of a module whose entries read as its attributes."""

TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")

HOOK_TABLES = frozenset(
    {*TENSOR_HOOKS, *(name for name in vars(torch.nn.Module()) if "hooks" in name)}
)
"""The dicts whose keys are the numbers of hooks' handles."""

CACHES = frozenset({"_flat_weights", "_flat_weight_refs"})
"""Attributes in which torch's recurrent layers cache their own parameters."""

OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
"""The classes of ops. Their attributes are the dispatcher's caches, which the first call fills."""

GLOBAL_HOOKS = {
    "forward_pre_hooks": _module._global_forward_pre_hooks,
    "forward_hooks": _module._global_forward_hooks,
    "backward_pre_hooks": _module._global_backward_pre_hooks,
    "backward_hooks": _module._global_backward_hooks,
}
"""The hooks that run for every module."""

ENVIRONMENT: dict[bytes, bytes] = vars(os.environ)["_data"]
"""The dict behind `os.environ`."""


def cuda_runtime() -> object:
    """Returns the globals of the module that starts the GPU. Backends that pass for CUDA put their
    own in its place.
    """
    return getattr(vars(torch.cuda)["_lazy_init"], "__globals__", None)


def dict_versions(dicts: Iterable[dict[Any, Any]]) -> list[int]:
    """Returns a number for each dict that changes whenever the dict does.

    Torch's own guards rest on it.
    """
    return list(map(_C._dynamo.guards.dict_version, dicts))
