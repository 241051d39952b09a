"""Lets the parameters of bitsandbytes be made from shardir's tensors, which have no data.

Loading under `lazy_init`, `model.to()` and PEFT's `merge` all make one. Their constructors call
`Tensor._make_subclass`, which takes only plain tensors and has no hook, so they are patched.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from shardir.interop.private import subclasses, tracing
from shardir.interop.private.patching import required


def accept_wrappers() -> None:
    """Patches bitsandbytes for good, if anything has imported it. Plain tensors see no change."""
    if "bitsandbytes" in sys.modules:
        _patch(sys.modules["bitsandbytes"])


@cache
def _patch(library: Any) -> None:
    # The library keeps this table for good, so it must not first be made without data.
    with tracing.untraced(), torch.device("cpu"):
        tables = required(library.functional, "name2qmap")
        tables.setdefault("dynamic", library.functional.create_dynamic_map())
    layers = library.nn
    for cls in (layers.Params4bit, layers.Int8Params):
        cls.__new__ = staticmethod(_accepting_wrappers(cls.__new__))
    stock = required(layers.Params4bit, "from_prequantized").__func__
    layers.Params4bit.from_prequantized = classmethod(_accepting_wrappers(stock))


def _accepting_wrappers(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a constructor that has `stock` set the attributes, and puts them on a wrapper."""

    @wraps(stock)
    def construct(cls: type[torch.Tensor], data: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not subclasses.is_ours(data):
            return stock(cls, data, *args, **kwargs)
        cls = subclasses.users_class(cls) or cls
        with tracing.untraced():
            template = stock(cls, torch.empty(0, dtype=data.dtype), *args, **kwargs)
        made = data.detach()
        made.__class__ = subclasses.deriving_from(type(made), cls)
        vars(made).update(vars(template))
        tracing.mark_as_parameter(made.requires_grad_(template.requires_grad))
        return made

    return construct
