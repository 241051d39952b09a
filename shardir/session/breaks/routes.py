"""Sending a submodule's calls to its part, with the module's hooks around that as they were."""

from collections.abc import Callable
from typing import Any

import torch

from shardir.interop.private.module_calls import call_of

Forward = Callable[..., Any]


class Route:
    """Takes the place of one submodule's `__call__`.

    The part stands in for `forward` only until it is called. So no guard, copy or pickle sees it.
    """

    def __init__(self, module: torch.nn.Module, part_for: Callable[..., Forward | None]) -> None:
        """`part_for(module, forward, arguments)` returns None for a call that is left as it is."""
        self._module = module
        self._part_for = part_for
        self._call = call_of(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._call(*args, **kwargs)
        part = self._part_for(self._module, self._module.forward, [args, kwargs])
        if part is None:
            return self._call(*args, **kwargs)
        attributes = vars(self._module)
        own = attributes.get("forward")

        def forward(*args: Any, **kwargs: Any) -> Any:
            restore()
            return part(*args, **kwargs)

        def restore() -> None:
            if attributes.get("forward") is forward and own is None:
                del attributes["forward"]
            elif attributes.get("forward") is forward:
                attributes["forward"] = own

        attributes["forward"] = forward
        try:
            return self._call(*args, **kwargs)
        finally:
            restore()
