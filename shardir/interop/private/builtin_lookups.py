"""Reports the look-ups whose names the bytecode does not show.

Examples are `getattr(self, f"w{i}")`, `vars(config)` and `open(path)`. Python has no hook for the
first two, and an audit hook for the third could never be removed. So for as long as a trace runs,
each module that uses one of these functions gets a global variable which hides the built-in one.
"""

import builtins
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from shardir.interop.assumptions import is_symbolic_trace
from shardir.interop.private.row_lists import list_for
from shardir.interop.private.sym_numbers import plain_type

LOOKUPS = frozenset({"getattr", "hasattr", "setattr", "vars", "dir", "open"})
SHADOWED = LOOKUPS | {"type", "list"}
"""The built-ins that a trace may hide. Its `type` and its `list` keep sizes symbolic."""

Listener = Callable[[FrameType, str, tuple[Any, ...]], None]
"""Gets the calling frame, the function's name and its arguments, before the call."""


class Lookups:
    """Puts the reporting functions into modules, and takes them out again."""

    def __init__(self, listener: Listener) -> None:
        self._functions: dict[str, Any] = {name: _reporting(name, listener) for name in LOOKUPS}
        self._placed: list[tuple[dict[str, Any], str]] = []

    def listen(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        """Makes code with these globals report its calls of the functions among `names`."""
        if str(namespace.get("__name__")).startswith("torch._"):
            return  # it looks up its own flags, several times an op
        for name in SHADOWED.intersection(names):
            if name in namespace:
                continue
            if function := self._functions.get(name) or _class_for(namespace, name):
                namespace[name] = function
                self._placed.append((namespace, name))

    def remove(self) -> None:
        for namespace, name in self._placed:
            namespace.pop(name, None)
        self._placed.clear()


def not_defined_in(namespace: dict[str, Any]) -> set[str]:
    """Returns the `SHADOWED` names that a module does not define itself.

    A trace may add them, which is no change of state.
    """
    origins = {name: getattr(namespace.get(name), "__module__", "shardir.") for name in SHADOWED}
    return {name for name, module in origins.items() if str(module).startswith("shardir.")}


def _class_for(namespace: dict[str, Any], name: str) -> type | None:
    stand_in_for = plain_type if name == "type" else list_for
    return stand_in_for(str(namespace.get("__name__"))) if is_symbolic_trace() else None


def _reporting(name: str, listener: Listener) -> Callable[..., Any]:
    """Returns a stand-in for a built-in function, which tells `listener` of each call."""

    def function(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if not args and name in ("vars", "dir"):  # these then look at their caller
            return caller.f_locals if name == "vars" else sorted(caller.f_locals)
        listener(caller, name, args)
        return vars(builtins)[name](*args, **kwargs)

    return function
