"""What the code of one trace can read."""

from dataclasses import dataclass, field
from typing import Any

import torch

MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
"""Parameters, buffers, submodules, hooks and the mode."""

Variables = tuple[tuple[int, tuple[Any, ...]], ...]
"""Names, after the `id` of the namespace that they are looked up in."""


@dataclass(frozen=True)
class Scope:
    names: frozenset[str] = MODULE_INTERNALS
    """The attributes that count, on any object."""
    followed_names: frozenset[str] = frozenset()
    """Those of them that followed code has used. Only these lead to the data in a trusted library's classes."""
    module_names: frozenset[str] = frozenset()
    """Those of these that may be members of a module: `self.read` does not mean that the code calls `os.read`."""
    backward_names: frozenset[str] = frozenset()
    """Those in lines that only the backward pass runs, such as a hook's, apart from names that the step assigns."""
    whole: frozenset[type] = frozenset()
    """The classes of whose instances all attributes count, as after `vars(config)`."""
    variables: Variables = ()
    """The global variables of followed code, the modules that it imports, and the environment variables read."""
    library_variables: Variables = ()
    """The global variables of trusted code."""
    namespaces: dict[int, tuple[str, dict[Any, Any]]] = field(default_factory=dict, compare=False)
    """Each namespace with its name, by its `id`."""
