"""Keys that are equal for the ops and states which differ only in the block that they belong to."""

from collections.abc import Hashable, Iterable

from xdsl.ir import Attribute, Operation

from shardir.dialects.annotations import BLOCK, SITE
from shardir.dialects.blocks.renaming import is_within, state_of
from shardir.dialects.dist.declarations import StateOp
from shardir.dialects.dist.origin import ORIGIN, origin_of

_NAMES_OF_STATE = ("sym_name", "of", "aliases")


class Likeness:
    """Makes the keys. They hold numbers in place of attributes, which are slow to compare.

    It keeps every attribute that it has seen alive, so that no other can take its id.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, int] = {}
        self._by_value: dict[Hashable, int] = {}
        self._origins: dict[tuple[int, str], int] = {}
        self._seen: list[Attribute] = []

    def of_op(self, op: Operation, block: str, first_site: int) -> Hashable:
        """Returns the key of an op of `block`, whose sites count from `first_site`.

        The key says nothing of where the operands come from.
        """
        key: list[Hashable] = [op.name, len(op._operands)]
        for name, attr in op.attributes.items():
            if name == ORIGIN:
                key.append(self._origins.get((id(attr), block)) or self._origin(op, block))
            elif name == SITE.name:
                key.append((name, SITE.get(op, 0) - first_site))
            elif name == BLOCK.name:
                key.append(tuple(_relative(each, block) for each in BLOCK.get(op, ())))
            elif name == "state" and (state := state_of(op)):
                key.append(_relative(state, block))
            else:
                key += name, self.number(attr)
        key += op.regions  # which are equal only to themselves
        key += map(self.number, op.properties.values())
        key += [self.number(result._type) for result in op.results]
        return tuple(key)

    def of_state(self, state: StateOp, block: str) -> Hashable:
        """Returns the key of a declaration. Its `why` is only for the report, and does not count."""
        aliases = state.aliases if "aliases" in state.attributes else ()
        names = [_relative(name, block) for name in (state.symbol, state.of or "", *aliases)]
        others = (
            (name, self.number(attr))
            for name, attr in state.attributes.items()
            if name not in _NAMES_OF_STATE and name != "why"
        )
        return (*names, *others)

    def number(self, attr: Attribute) -> int:
        """Returns a number above 0 that only equal attributes share."""
        number = self._by_id.get(id(attr))
        if number is None:
            self._seen.append(attr)
            number = self._by_id[id(attr)] = self.shortened(attr)
        return number

    def _origin(self, op: Operation, block: str) -> int:
        attr = op.attributes[ORIGIN]
        phase, module, file, line = origin_of(op)
        self._seen.append(attr)
        number = self.shortened((phase, _relative(module, block), file, line))
        self._origins[id(attr), block] = number
        return number

    def shortened(self, key: Hashable) -> int:
        """Returns a number above 0 that only equal keys share."""
        return self._by_value.setdefault(key, len(self._by_value) + 1)


def first_site_in(ops: Iterable[Operation]) -> int | None:
    """Returns the lowest site of the random ops among `ops`, or None if they have none."""
    return min((SITE.get(op, 0) for op in ops if SITE.name in op.attributes), default=None)


def _relative(name: str, block: str) -> tuple[bool, str]:
    """Returns whether a name is in `block`, and what is left of it without that of the block."""
    return (True, name[len(block) :]) if is_within(name, block) else (False, name)
