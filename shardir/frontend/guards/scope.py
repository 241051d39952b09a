"""What the code of one trace can read."""

from dataclasses import dataclass, field
from typing import Any

import torch

MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
"""The attributes of every `nn.Module`: parameters, buffers, submodules, hooks and the mode."""

VariableNames = tuple[tuple[int, tuple[Any, ...]], ...]
"""Pairs of a namespace's `id` and the names that are looked up in it."""


@dataclass(frozen=True)
class Scope:
    """The names that a trace's code has used. A walk follows only these.

    Followed code is the user's and that of unknown packages. The rest is trusted: see `trust.py`.
    """

    names: frozenset[str] = MODULE_INTERNALS
    """The attributes that count, on any object."""
    followed_names: frozenset[str] = frozenset()
    """The `names` that followed code has used. Only these lead to a trusted class's data."""
    module_names: frozenset[str] = frozenset()
    """The `followed_names` that may be members of a module: `self.read` is not `os.read`."""
    backward_names: frozenset[str] = frozenset()
    """The names in lines that only the backward pass runs, less those that the step assigns."""
    whole: frozenset[type] = frozenset()
    """The classes of whose instances all attributes count, as after `vars(config)`."""
    variables: VariableNames = ()
    """The globals, imported modules and environment variables that followed code has read."""
    library_variables: VariableNames = ()
    """The global variables of trusted code."""
    namespaces: dict[int, tuple[str, dict[Any, Any]]] = field(default_factory=dict, compare=False)
    """Each namespace with its name, by its `id`."""
