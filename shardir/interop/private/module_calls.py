"""Taking over the calls of a module, with its hooks inside.

No public hook serves: a pair of hooks cannot wrap the user's own, and would be pickled and copied
with the module. `Module.compile` keeps its result in the attribute that is used here, which pickles
and copies leave out.
"""

from collections.abc import Callable
from typing import Any

import torch

from shardir.interop.private.patching import required


def call_of(module: torch.nn.Module) -> Callable[..., Any]:
    """Returns what calling the module runs at present."""
    return required(module, "_compiled_call_impl") or required(module, "_call_impl")


def route_calls(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """Has every call of the module go to `call`, in place of its hooks and its `forward`."""
    vars(module)["_compiled_call_impl"] = call
