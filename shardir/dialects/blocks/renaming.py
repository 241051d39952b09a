"""Turns the ops of one block into those of another block that is like it."""

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import StringAttr, SymbolRefAttr
from xdsl.ir import Attribute, Operation, SSAValue

from shardir.dialects.annotations import SITE
from shardir.dialects.attributes import symbol_ref, to_attr
from shardir.dialects.dist.declarations import StateOp
from shardir.dialects.dist.origin import ORIGIN, OriginAttr

_STATE = "state"


def is_within(name: str, block: str) -> bool:
    """Returns whether a module's or a state's name is that of `block`, or of something in it."""
    return name.startswith(block) and name[len(block) : len(block) + 1] in ("", ".")


def state_of(op: Operation) -> str | None:
    """Returns the state that an op names, as a load, a store and a gradient's marker do."""
    attr = op.attributes.get(_STATE)
    return attr.root_reference.data if type(attr) is SymbolRefAttr else None


class Renaming:
    """Replaces the names of the `old` blocks by the `new` ones, in origins and in states' names.

    Random ops get `site_offset` added to their sites, so that each block draws its own numbers.
    """

    def __init__(self, old: Sequence[str], new: Sequence[str], site_offset: int = 0) -> None:
        self.pairs = list(zip(old, new, strict=True))
        self.site_offset = site_offset
        self._origins: dict[int, tuple[Attribute, Attribute]] = {}
        """Each origin so far, by its id, with what it becomes."""

    def name(self, name: str) -> str:
        """Returns a module's or a state's new name. One outside the blocks stays as it is."""
        for old, new in self.pairs:
            if is_within(name, old):
                return new + name[len(old) :]
        return name

    def attributes(self, op: Operation) -> dict[str, Attribute]:
        """Returns the attributes for a copy of `op`."""
        attributes = dict(op.attributes)
        if isinstance(origin := attributes.get(ORIGIN), OriginAttr):
            attributes[ORIGIN] = self._origin(origin)
        if (state := state_of(op)) is not None:
            attributes[_STATE] = symbol_ref(self.name(state))
        if self.site_offset and SITE.is_on(op):
            attributes[SITE.name] = to_attr(SITE.get(op, 0) + self.site_offset)
        return attributes

    def apply(self, op: Operation) -> None:
        """Renames an op in place."""
        op.attributes = self.attributes(op)

    def copy(self, op: Operation, operands: Iterable[SSAValue]) -> Operation:
        """Returns a copy of `op` that is in no block yet."""
        copy = op.create(
            operands=tuple(operands),
            result_types=[result.type for result in op.results],
            properties=op.properties,
            attributes=self.attributes(op),
            location=op.location,
        )
        for old, new in zip(op.results, copy.results, strict=True):
            if old.name_hint:
                new.name_hint = old.name_hint
        return copy

    def declaration(self, state: StateOp) -> StateOp:
        """Returns the declaration of the other block's state."""
        changed: dict[str, Attribute] = {"sym_name": StringAttr(self.name(state.symbol))}
        if "of" in state.attributes:
            changed["of"] = StringAttr(self.name(state.of or ""))
        if "aliases" in state.attributes:
            changed["aliases"] = to_attr(list(map(self.name, state.aliases)))
        return StateOp.create(attributes=state.attributes | changed, location=state.location)

    def _origin(self, origin: OriginAttr) -> Attribute:
        known = self._origins.get(id(origin))
        if known is None:
            renamed = origin.data._replace(module=self.name(origin.data.module))
            known = self._origins[id(origin)] = origin, OriginAttr(renamed)
        return known[1]
