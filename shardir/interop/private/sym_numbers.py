"""Making torch's symbolic numbers pass for plain ones in the model's code.

Code that asks `isinstance(x, int)`, or makes a key of `str(x)`, would otherwise take another path than it does in
eager PyTorch, and no guard would tell.
"""

import importlib
import math
import sys
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch

from shardir.dialects.sizes import real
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
            return repr(
                self.node.value if _caller() in _KNOW_OF_SYMBOLS else fixed(self.node.value)
            )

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


_DISGUISES = {
    torch.SymInt: _disguise(torch.SymInt, int),
    torch.SymFloat: _disguise(torch.SymFloat, float),
}

_PLAIN_TYPES = {
    _DISGUISES[torch.SymInt]: int,
    _DISGUISES[torch.SymFloat]: float,
    torch.SymBool: bool,
}


class _ActingAsType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:  # a metaclass that the model has derived from it
            return super().__call__(*args, **kwargs)
        found = type(*args, **kwargs)
        return _Type if found is type else _PLAIN_TYPES.get(found, found)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, type) if cls is _Type else super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, type) if cls is _Type else super().__subclasscheck__(subclass)

    def __getitem__(cls, argument: Any) -> Any:
        return type[argument]


class _Type(type, metaclass=_ActingAsType):
    """Like `type`, except that `type(length) is int` holds for a symbol."""


def plain_type(module: str) -> type | None:
    """Returns what `type` must be in the module with this name, unless that knows of symbols or is Python's own."""
    package = module.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    return None if package in (*_KNOW_OF_SYMBOLS, "sympy") or is_standard else _Type


@contextmanager
def passing_for_plain() -> Generator[None]:
    """Inside, the functions of `math` also take symbolic numbers, which they would otherwise fix."""
    importlib.import_module(
        "torch._dynamo"
    )  # the first traced op would, and it keeps `math`'s functions in tables

    replacements = [
        *((kind, "__init__", _initializer(disguise)) for kind, disguise in _DISGUISES.items()),
        *((math, name, _taking_symbols(getattr(math, name))) for name in _MATH),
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


def is_symbolic(value: object) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat) and isinstance(value.node, Node)


def _taking_symbols(original: Callable[..., float]) -> Callable[..., Any]:
    @wraps(original)
    def function(*args: Any) -> Any:
        if not any(map(is_symbolic, args)) or len(args) != 1 + (original.__name__ == "pow"):
            return original(*args)
        return to_torch(
            real(original.__name__, *(from_torch(x) if is_symbolic(x) else float(x) for x in args))
        )

    return function
