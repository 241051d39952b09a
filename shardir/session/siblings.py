"""Lets parts that differ only in their weights, such as an encoder's layers, share one compile.

Each is traced, since only that shows that they are alike. The passes then run for the first, and
its siblings get that program under their own names.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from xdsl.dialects.builtin import ModuleOp

from shardir.comm.world import World
from shardir.dialects.blocks.calls import block_functions
from shardir.dialects.blocks.renaming import Renaming
from shardir.dialects.blocks.stacks import stacks_of
from shardir.dialects.convention import convention_of, set_convention
from shardir.dialects.dist.declarations import StateOp
from shardir.dialects.dist.layout import Layout
from shardir.dialects.fingerprint import fingerprint
from shardir.dialects.settings import options_of, set_options
from shardir.passes.cost import estimate

_firsts: WeakKeyDictionary[ModuleOp, ModuleOp] = WeakKeyDictionary()


class Compiled(NamedTuple):
    """A part's program after the passes, with what `compile_program` gave for it."""

    part: str
    module: ModuleOp
    planned: ModuleOp | None


class Siblings:
    """The programs of one model's parts, by what they were before the passes."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._compiled: dict[object, Compiled] = {}

    @staticmethod
    def key_of(module: ModuleOp, part: str, kind: type, pinned: Mapping[str, Layout]) -> object:
        """Returns what is equal for parts that would get the same program, given equal room."""
        nameless = _renamed(module, part, "")
        set_options(nameless, replace(options_of(module), memory_limit=None))
        pins = sorted((name.removeprefix(part), str(layout)) for name, layout in pinned.items())
        return kind, fingerprint(nameless), tuple(pins)

    def add(self, key: object, compiled: Compiled) -> None:
        """Keeps a program for siblings, unless it has repeated blocks, which name their own."""
        _, module, planned = compiled
        if not any(
            stacks_of(each) or block_functions(each) for each in (module, planned or module)
        ):
            # Packing will change the original.
            self._compiled[key] = compiled._replace(planned=planned and planned.clone())

    def find(self, key: object, part: str, limit: int | None) -> Compiled | None:
        """Returns a sibling's program under the names of `part`, if one fits. Collective."""
        first = self._compiled.get(key)
        if first and limit and estimate(first.module).peak_bytes > limit:
            first = None
        # Ranks may have traced a part's ops in different orders, and then have different keys.
        if len(set(self._world.all_gather_object(first and first.part))) > 1 or first is None:
            return None
        module = _renamed(first.module, first.part, part)
        _firsts[module] = first.module
        return Compiled(part, module, first.planned and _renamed(first.planned, first.part, part))

    def clear(self) -> None:
        self._compiled.clear()


def first_sibling(module: ModuleOp) -> ModuleOp:
    """Returns the program that `module` is a copy of, or itself if the passes have run for it."""
    return _firsts.get(module, module)


def _renamed(module: ModuleOp, old: str, new: str) -> ModuleOp:
    """Returns a copy in which the states and origins inside the submodule `old` are in `new`."""
    renaming = Renaming([old], [new])
    copy = module.clone()
    for op in copy.walk():
        if isinstance(op, StateOp):
            op.attributes = renaming.declaration(op).attributes
        else:
            renaming.apply(op)
    convention = convention_of(copy)
    gradients = tuple(map(renaming.name, convention.gradients))
    set_convention(copy, replace(convention, gradients=gradients))
    return copy
