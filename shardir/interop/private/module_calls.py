"""Taking over the calls of a module, with its hooks inside.

No public hook serves: a pair of hooks cannot wrap the user's own, and would be pickled and copied
with the module. `Module.compile` keeps its result in the attribute that is used here, which pickles
and copies leave out.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

import torch

from shardir.interop.private.patching import replacing, required


def call_of(module: torch.nn.Module) -> Callable[..., Any]:
    """Returns what calling the module runs at present."""
    return required(module, "_compiled_call_impl") or required(module, "_call_impl")


def intercepting_calls(call: Callable[..., Any]) -> AbstractContextManager[None]:
    """Sends every call of any module in the block to `call(stock, module, args, kwargs)`.

    A global pre-hook would come too late to replace `forward`, which torch has looked up by then.
    """
    stock = torch.nn.Module.__call__

    @wraps(stock)
    def intercepted(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return stock(self, *args, **kwargs)
        return call(stock, self, args, kwargs)

    return replacing(torch.nn.Module, "__call__", intercepted)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the module that `torch.compile` has wrapped in this one, or else this one."""
    return getattr(module, "_orig_mod") if type(module).__name__ == "OptimizedModule" else module  # noqa: B009


def route_calls(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """Has every call of the module go to `call`, in place of its hooks and its `forward`."""
    vars(module)["_compiled_call_impl"] = call
