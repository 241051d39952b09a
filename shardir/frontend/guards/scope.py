"""What some code can read, going by the names in it."""

from __future__ import annotations

import dis
import os
import sys
import sysconfig
from dataclasses import dataclass, field
from functools import cache, lru_cache
from types import CodeType
from typing import Any

import torch

import shardir

MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
"""Parameters, buffers, submodules, hooks and the mode."""

OWN_FOLDER = os.path.dirname(shardir.__file__) + os.sep
_INSTALLED = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")), OWN_FOLDER)
_NEVER_THE_USERS = frozenset({"torch", "transformers", "peft", "trl", "shardir", *sys.stdlib_module_names}) - {
    "__main__"
}


@dataclass(frozen=True)
class Scope:
    names: frozenset[str] = MODULE_INTERNALS
    """The attributes that count, on any object."""
    variables: tuple[tuple[int, tuple[str, ...]], ...] = ()
    """The global variables that count, after the `id` of their namespace."""
    packages: frozenset[str] = frozenset()
    """Installed packages that are the user's own code all the same, since the model comes from them."""
    namespaces: dict[int, dict[str, Any]] = field(default_factory=dict, compare=False)

    def is_the_users(self, namespace: dict[str, Any]) -> bool:
        """Libraries keep caches and registries in their globals and classes, which say nothing about a model."""
        package = str(namespace.get("__name__")).partition(".")[0]
        if package in _NEVER_THE_USERS:
            return False
        return package in (*self.packages, "__main__") or not str(namespace.get("__file__")).startswith(_INSTALLED)


@cache
def attributes_in(code: CodeType) -> frozenset[str]:
    """Strings count too, for `getattr`."""
    return frozenset((*code.co_names, *(item for item in code.co_consts if type(item) is str and item.isidentifier())))


@lru_cache(maxsize=4096)
def variables_in(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
