"""Making torch's symbolic numbers pass for plain ones in the model's code.

Code that asks `isinstance(x, int)`, or makes a key of `str(x)`, would otherwise take another path than it does in
eager PyTorch, and no guard would tell.
"""

import math
import sys
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from shardir.dialects.sizes import Symbolic, real
from shardir.interop.assumptions import fixed
from shardir.interop.private.sym_nodes import Node, from_torch, to_torch

_KNOW_OF_SYMBOLS = frozenset({"torch", "shardir"})
_MATH = ("sqrt", "exp", "log", "log2", "sin", "cos", "tanh", "pow")


def _caller() -> str:
    """The package of the code that has called the calling method."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]


def _disguise(symbolic: type, plain: type) -> type:
    class Disguised(symbolic):
        @property
        def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
            return Disguised if _caller() in _KNOW_OF_SYMBOLS else plain

        def __repr__(self) -> str:
            return repr(self.node.value if _caller() in _KNOW_OF_SYMBOLS else fixed(self.node.value))

        def __format__(self, spec: str) -> str:
            # transformers writes the message of a check before it knows whether the check has failed.
            is_message = not spec and _caller() in (*_KNOW_OF_SYMBOLS, "transformers")
            return repr(self.node.value) if is_message else format(fixed(self.node.value), spec)

        def __reduce_ex__(self, protocol: object) -> Any:
            return plain, (fixed(self.node.value),)

        def __deepcopy__(self, memo: object = None) -> Any:
            return self

        __copy__ = __deepcopy__

    return Disguised


_DISGUISES = {torch.SymInt: _disguise(torch.SymInt, int), torch.SymFloat: _disguise(torch.SymFloat, float)}


@contextmanager
def passing_for_plain() -> Generator[None]:
    """Inside, `math` and `torch.tensor` also take symbolic numbers, which they would otherwise fix."""
    replacements = [
        *((kind, "__init__", _initializer(disguise)) for kind, disguise in _DISGUISES.items()),
        *((math, name, partial(_math, name, getattr(math, name))) for name in _MATH),
        *((torch, name, partial(_tensor, getattr(torch, name))) for name in ("tensor", "as_tensor")),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def _initializer(disguise: type) -> Callable[[Any, Any], None]:
    """Torch's C++ makes most of these objects, and always of its own class."""

    def initialize(self: Any, node: Any) -> None:
        self.node = node
        if type(node) is Node:
            self.__class__ = disguise

    return initialize


def _is_symbolic(value: object) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat) and isinstance(value.node, Node)


def _math(name: str, original: Callable[..., float], *args: Any) -> Any:
    if not any(map(_is_symbolic, args)) or len(args) != 1 + (name == "pow"):
        return original(*args)
    values = [from_torch(arg) if _is_symbolic(arg) else float(arg) for arg in args]
    result: Symbolic | float = real(name, *values)
    return to_torch(result)


def _tensor(original: Callable[..., torch.Tensor], data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    items = data if type(data) in (list, tuple) else [data]
    is_numbers = any(map(_is_symbolic, items)) and all(_is_symbolic(x) or type(x) in (int, float) for x in items)
    if not is_numbers or args or kwargs.keys() - {"dtype", "device"}:
        return original(data, *args, **kwargs)
    is_float = any(isinstance(item, float | torch.SymFloat) for item in items)
    kwargs["dtype"] = kwargs.get("dtype") or (torch.get_default_dtype() if is_float else torch.int64)
    scalars = [torch.full((), item, **kwargs) for item in items]
    return torch.stack(scalars) if items is data else scalars[0]
