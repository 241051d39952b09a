"""Seeing the look-ups whose names the bytecode does not show: `getattr(self, f"w{i}")`, `vars(config)`, `open(path)`.

Python has no hook for the first two, and an audit hook for the third could never be removed. So for as long as a trace
runs, each module that uses one of these functions gets a global variable which hides the built-in one.
"""

import builtins
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

LOOKUPS = frozenset({"getattr", "hasattr", "setattr", "vars", "dir", "open"})

Listener = Callable[[FrameType, str, tuple[Any, ...]], None]
"""Gets the calling frame, the function's name and its arguments, before the call."""


class Lookups:
    def __init__(self, listener: Listener) -> None:
        self._functions = {name: _reporting(name, listener) for name in LOOKUPS}
        self._placed: list[tuple[dict[str, Any], str]] = []

    def listen(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        """Makes code with these globals report its calls of the functions among `names`."""
        for name in LOOKUPS.intersection(names):
            if name not in namespace:
                namespace[name] = self._functions[name]
                self._placed.append((namespace, name))

    def remove(self) -> None:
        for namespace, name in self._placed:
            namespace.pop(name, None)
        self._placed.clear()


def not_defined_in(namespace: dict[str, Any]) -> set[str]:
    """Returns the functions that a module does not define itself. A trace may add them, which is no change of state."""
    return {name for name in LOOKUPS if getattr(namespace.get(name), "__module__", __name__) == __name__}


def _reporting(name: str, listener: Listener) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if not args and name in ("vars", "dir"):  # these then look at their caller
            return caller.f_locals if name == "vars" else sorted(caller.f_locals)
        listener(caller, name, args)
        return vars(builtins)[name](*args, **kwargs)

    return function
