"""Which dims and numbers have been seen to vary, and the symbols that a trace gives them."""

import re
from collections.abc import Container, Hashable, Mapping
from itertools import count

from shardir.dialects.sizes import Number, Symbol, Symbolic
from shardir.dialects.sizes.syntax import is_symbol_name
from shardir.frontend.dynamic.named_dims import UNBOUNDED
from shardir.frontend.tracing.variables import Slot, Variables
from shardir.interop.numbers import LARGEST
from shardir.options.kinds import Bounds

Observed = Mapping[Slot, int | float]
"""The value of each slot in one call."""


class History:
    """Remembers which slots have had more than one value, or are named by `dynamic=`.

    Dims in the same position that have always been equal share a symbol, as the lengths of tokens
    and labels do.
    """

    def __init__(self, named: Mapping[Slot, Bounds]) -> None:
        self.named = named
        self.varying = set(named)
        self._first: dict[Slot, int | float] = {}
        self._groups: dict[Slot, Hashable] = {}
        """A label for each dim. Those with the same label have always been equal."""
        self._new_groups = count()

    def __copy__(self) -> "History":
        twin = History(self.named)
        twin.varying = set(self.varying)
        twin._first = dict(self._first)
        twin._groups = dict(self._groups)
        twin._new_groups = self._new_groups
        return twin

    def observe(self, observed: Observed) -> None:
        """Notes the values of one call, and splits each group whose dims now differ."""
        split: dict[Hashable, int] = {}
        for slot, value in observed.items():
            if self._first.setdefault(slot, value) != value:
                self.varying.add(slot)
            if slot.dim is not None:
                group = self._groups.get(slot, (slot.dim, self.named.get(slot)))
                self._groups[slot] = split.setdefault((group, value), next(self._new_groups))

    def variables(
        self, observed: Observed, bounds: Mapping[Slot, Bounds], fixed: Container[Slot] = ()
    ) -> Variables:
        """Returns symbols for the slots that vary and are not `fixed`, with `observed` as
        examples.
        """
        symbols: dict[Hashable, Symbolic] = {}
        slots = {}
        taken: set[str] = set()
        for slot, value in observed.items():
            is_empty_dim = slot.dim is not None and not value
            if slot not in self.varying or slot in fixed or is_empty_dim:
                continue
            group = self._groups.get(slot, slot)
            if group not in symbols:
                name = _unique(_name(slot, observed), taken)
                symbols[group] = _symbol(name, slot, value, bounds.get(slot, UNBOUNDED))
            slots[slot] = symbols[group]
        return Variables(slots)


def _symbol(name: str, slot: Slot, value: float, bounds: Bounds) -> Symbolic:
    if not isinstance(value, int):
        return Number(name, value)
    if slot.dim is None:
        return Symbol(name, value, 0 if value >= 0 else -LARGEST)
    # At a size of 1 the trace would take every shortcut, and hold for no other size.
    least, most = bounds
    return Symbol(name, 2 if value == 1 and most != 1 else value, least, most)


def _name(slot: Slot, observed: Observed) -> str:
    """Returns a name for a slot's symbol: a letter for a dim, and the path for a number."""
    if slot.dim is None:
        name = "_".join(re.findall("[A-Za-z0-9]+", str(slot)))
        return name if is_symbol_name(name) else f"the_{name}"
    is_image = Slot(slot.place, 3) in observed
    letters = "BCHW" if is_image else "BS"
    return letters[slot.dim] if slot.dim < len(letters) else "N"


def _unique(name: str, taken: set[str]) -> str:
    """Returns the first of `S`, `S2`, `S3` and so on that is free, and adds it to `taken`."""
    found = name
    suffixes = count(2)
    while found in taken:
        found = f"{name}{next(suffixes)}"
    taken.add(found)
    return found
