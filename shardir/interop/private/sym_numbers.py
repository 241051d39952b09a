"""Making torch's symbolic numbers pass for plain ones in the model's code.

Code that asks `isinstance(x, int)`, or makes a key of `str(x)`, would otherwise take another path
than it does in eager PyTorch, and no guard would tell.

No public hook serves. Torch's C++ makes these objects, always of its own classes, so their
`__init__` is patched. The functions of `math` ask only for `__float__`, which fixes a number, so
they are patched too.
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
from shardir.interop.private.patching import replacing
from shardir.interop.private.sym_nodes import SymbolNode, from_torch, to_torch

_KNOW_OF_SYMBOLS = frozenset({"torch", "shardir"})
_MATH = ("sqrt", "exp", "log", "log2", "sin", "cos", "tanh", "pow")


def _caller() -> str:
    """Returns the package of the code that has called the calling method."""
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0]


def _disguise(symbolic: type, plain: type) -> type:
    """Returns a subclass of `SymInt` or `SymFloat` that looks like `plain` to the model's code.

    Torch and shardir still see what it is. Printing or pickling it fixes its value.
    """

    class Disguised(symbolic):
        """Answers according to who asks."""

        @property
        def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
            return Disguised if _caller() in _KNOW_OF_SYMBOLS else plain

        def __repr__(self) -> str:
            value = self.node.value
            return repr(value if _caller() in _KNOW_OF_SYMBOLS else fixed(value))

        def __format__(self, spec: str) -> str:
            # transformers writes a check's message before it knows whether the check has failed.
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
    """The metaclass that makes calls, checks and subscripts of `_Type` act as those of `type`."""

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
    """Returns what stands for `type` in the module with this name, during a trace with symbols.

    Returns None for a module that knows of symbols, or that is Python's own.
    """
    package = module.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    return None if package in (*_KNOW_OF_SYMBOLS, "sympy") or is_standard else _Type


@contextmanager
def passing_for_plain() -> Generator[None]:
    """In this block, symbolic numbers pass for plain ones, and `math` keeps them symbolic."""
    # Otherwise the first traced op imports it, and its tables keep the patched `math` functions.
    importlib.import_module("torch._dynamo")

    with ExitStack() as stack:
        for kind, disguise in _DISGUISES.items():
            stack.enter_context(replacing(kind, "__init__", _initializer(disguise)))
        for name in _MATH:
            stack.enter_context(replacing(math, name, _taking_symbols(getattr(math, name))))
        yield


def _initializer(disguise: type) -> Callable[[Any, Any], None]:
    """Returns an `__init__` that gives an object with one of our nodes the class `disguise`."""

    def initialize(self: Any, node: Any) -> None:
        self.node = node
        if type(node) is SymbolNode:
            self.__class__ = disguise

    return initialize


def is_symbolic(value: object) -> bool:
    """Returns whether it is a `SymInt` or a `SymFloat` of shardir's, and not of torch's own."""
    return isinstance(value, torch.SymInt | torch.SymFloat) and isinstance(value.node, SymbolNode)


def _taking_symbols(original: Callable[..., float]) -> Callable[..., Any]:
    """Returns a function of `math` in a form that gives a symbolic result for symbolic numbers."""
    name = original.__name__
    arity = 2 if name == "pow" else 1  # `log` with a base has no expression

    @wraps(original)
    def function(*args: Any) -> Any:
        if not any(map(is_symbolic, args)) or len(args) != arity:
            return original(*args)
        values = (from_torch(x) if is_symbolic(x) else float(x) for x in args)
        return to_torch(real(name, *values))

    return function
