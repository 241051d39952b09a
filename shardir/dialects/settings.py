"""Stores a program's options on its module.

The passes, the runtime and a saved file all read them there, and so agree on them.
"""

from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module_attributes import read_attributes, write_attributes
from shardir.options.definitions import OPTIONS, Options

_STORED = {name: option.kind for name, option in OPTIONS.items() if option.stored}


def options_of(module: ModuleOp) -> Options:
    """Returns the options that a program is compiled with."""
    stored = read_attributes(module, _STORED)
    return Options(**{name: _STORED[name].loaded(value) for name, value in stored.items()})


def set_options(module: ModuleOp, options: Options) -> None:
    """Stores the options that differ from their defaults, in place of those that the module has."""
    given = options.given()
    values = {
        name: kind.stored(given[name]) if name in given else None for name, kind in _STORED.items()
    }
    write_attributes(module, values)


def update_options(module: ModuleOp, **changes: Any) -> Options:
    """Stores those of `changes` that are not `None`, and returns all the options.

    A pass calls this with its own options, so that the passes after it see them too.
    """
    changes = {name: value for name, value in changes.items() if value is not None}
    options = replace(options_of(module), **changes)
    if changes:
        set_options(module, options)
    return options
