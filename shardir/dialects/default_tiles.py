"""Stores the number of tiles that a model's own code asked for.

They are the module attribute `shardir.default_tiles = ["lm_head:16"]`.
"""

from collections.abc import Mapping

from xdsl.dialects.builtin import ModuleOp

from shardir.dialects.module_attributes import read_attributes, write_attributes
from shardir.options.kinds import CountsByModule

_NAME = "default_tiles"
_KIND = CountsByModule(most=1 << 40)


def default_tiles_of(module: ModuleOp) -> dict[str, int]:
    """Returns the number of tiles that one device would need, by the name of the layer."""
    stored = read_attributes(module, [_NAME])
    return _KIND.checked(_NAME, stored[_NAME]) if stored else {}


def set_default_tiles(module: ModuleOp, counts: Mapping[str, int]) -> None:
    write_attributes(module, {_NAME: _KIND.stored(counts) or None})
