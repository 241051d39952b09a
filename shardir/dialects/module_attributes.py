"""Reads and writes the module attributes named `shardir.*` as Python values.

Other code reads them through three typed records: the options (`settings.py`), the calling
convention (`convention.py`) and the compile stage (`compile_stage.py`). The attributes' names
belong to the stored format.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.attributes import from_attr, to_attr

_PREFIX = "shardir."


def read_attributes(module: ModuleOp, names: Iterable[str]) -> dict[str, Any]:
    """Returns the values of those of `names` that the module has."""
    found = {name: module.attributes.get(_PREFIX + name) for name in names}
    return {name: from_attr(attr) for name, attr in found.items() if attr is not None}


def write_attributes(module: ModuleOp, values: Mapping[str, Any]) -> None:
    """Stores each value as `shardir.<name>`. A value of `None` removes the attribute."""
    for name, value in values.items():
        if value is None:
            module.attributes.pop(_PREFIX + name, None)
        else:
            module.attributes[_PREFIX + name] = to_attr(value)
