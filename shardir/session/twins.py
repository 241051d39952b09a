"""Lets parts that differ only in their weights, such as a model's layers, share one compile.

Each is traced, since only that shows that they are alike. The passes then run for the first, and
the others get its program under their own names.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Attribute

from shardir.comm.agreement import fingerprint
from shardir.comm.world import World
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.origin import OriginAttr
from shardir.dialects.module import states_of
from shardir.dialects.settings import options_of, set_options
from shardir.passes.cost import estimate

_firsts: WeakKeyDictionary[ModuleOp, ModuleOp] = WeakKeyDictionary()


class Compiled(NamedTuple):
    """A part's program after the passes, with what `compile_program` gave for it."""

    part: str
    module: ModuleOp
    planned: ModuleOp | None


class Twins:
    """The programs of one model's parts, by what they were before the passes."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._compiled: dict[object, Compiled] = {}

    @staticmethod
    def key_of(module: ModuleOp, part: str, kind: type, pinned: Mapping[str, Layout]) -> object:
        """Returns what is equal for parts that would get the same program, given equal room."""
        nameless = renamed(module, part, "")
        set_options(nameless, replace(options_of(module), memory_limit=None))
        pins = sorted((name.removeprefix(part), str(layout)) for name, layout in pinned.items())
        return kind, fingerprint(nameless), tuple(pins)

    def add(self, key: object, compiled: Compiled) -> None:
        planned = compiled.planned and compiled.planned.clone()  # packing will change the original
        self._compiled[key] = compiled._replace(planned=planned)

    def find(self, key: object, part: str, limit: int | None) -> Compiled | None:
        """Returns a twin's program under the names of `part`, if one fits the limit. Collective."""
        twin = self._compiled.get(key)
        if twin and limit and estimate(twin.module).peak_bytes > limit:
            twin = None
        # Ranks may have traced a part's ops in different orders, and then have different keys.
        if len(set(self._world.all_gather_object(twin and twin.part))) > 1 or twin is None:
            return None
        module = renamed(twin.module, twin.part, part)
        _firsts[module] = twin.module
        return Compiled(part, module, twin.planned and renamed(twin.planned, twin.part, part))

    def clear(self) -> None:
        self._compiled.clear()


def first_twin(module: ModuleOp) -> ModuleOp:
    """Returns the program that `module` is a copy of, or itself if the passes have run for it."""
    return _firsts.get(module, module)


def renamed(module: ModuleOp, old: str, new: str) -> ModuleOp:
    """Returns a copy in which the states and origins inside the submodule `old` are in `new`."""

    def moved(name: str) -> str:
        return new + name.removeprefix(old) if f"{name}.".startswith(f"{old}.") else name

    names = (name for op in states_of(module).values() for name in (op.symbol, *op.aliases))
    states = {name: moved(name) for name in names}

    @cache
    def rename(attribute: Attribute) -> Attribute:
        return _with_names(attribute, states, moved, rename)

    copy = module.clone()
    for op in copy.walk():
        for table in (op.attributes, op.properties):
            table.update({key: rename(value) for key, value in table.items()})
    return copy


def _with_names(
    attribute: Any,
    states: Mapping[str, str],
    moved: Callable[[str], str],
    rename: Callable[[Attribute], Attribute],
) -> Attribute:
    match attribute:
        case StringAttr(data=name) if name in states:
            return StringAttr(states[name])
        case SymbolRefAttr() if attribute.string_value() in states:
            return SymbolRefAttr(states[attribute.string_value()])
        case OriginAttr(data=origin):
            return OriginAttr(origin._replace(module=moved(origin.module)))
        case ArrayAttr():
            return ArrayAttr(map(rename, attribute.data))
        case DictionaryAttr():
            return DictionaryAttr({key: rename(value) for key, value in attribute.data.items()})
        case _:
            return attribute
