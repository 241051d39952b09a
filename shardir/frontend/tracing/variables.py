"""The dims and the numbers that a trace leaves symbolic."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shardir.dialects.sizes import (
    Number,
    Symbol,
    Symbolic,
    Values,
    evaluate,
    substitute,
    symbols_in,
)
from shardir.dialects.sizes.polynomials import terms_of
from shardir.interop import trees
from shardir.interop.numbers import kind_of


class Slot(NamedTuple):
    """A dim of one of the batch's tensors, a number in the batch, or a number in Python state."""

    place: trees.Path | str
    """A path in the batch, or a name such as `model.temperature`."""
    dim: int | None = None

    @property
    def in_batch(self) -> bool:
        return not isinstance(self.place, str)

    def __str__(self) -> str:
        if isinstance(self.place, str):
            name = self.place
        else:
            name = "batch" + "".join(f"[{key!r}]" for key in self.place)
        return name if self.dim is None else f"dim {self.dim} of {name}"


@dataclass(frozen=True)
class Variables:
    """The slots that one trace leaves symbolic. Any other slot keeps the value that it has."""

    slots: Mapping[Slot, Any] = field(default_factory=dict)
    """A symbol for each, or an expression of other slots' symbols."""
    stands_alone: bool = False
    """Whether the program will run without the model. Its text must then hold all guards."""
    decomposes: bool = False
    """Whether composite ops run their Python forms, since some in C++ need fixed sizes."""

    def __bool__(self) -> bool:
        return bool(self.slots)

    @property
    def symbols(self) -> list[Symbol | Number]:
        return symbols_in(list(self.slots.values()))

    def only(self, slots: Iterable[Slot]) -> Variables:
        return replace(self, slots={slot: self.slots[slot] for slot in slots})

    @property
    def of_batch(self) -> Variables:
        return self.only(slot for slot in self.slots if slot.in_batch)

    def substituted(self, values: Values) -> Variables:
        """Returns these with some symbols replaced, and without the slots that become constant."""
        slots = {slot: substitute(value, values) for slot, value in self.slots.items()}
        symbolic = {slot: value for slot, value in slots.items() if isinstance(value, Symbolic)}
        return replace(self, slots=symbolic)

    def shapes(self, batch: Any) -> list[tuple[Any, ...]]:
        """Returns the shapes of the batch's tensors, with symbols for the dims that vary."""
        tensors, tree = trees.flatten(batch)
        return [
            tuple(self.slots.get(Slot(path, dim), size) for dim, size in enumerate(tensor.shape))
            for path, tensor in zip(trees.paths(tree), tensors, strict=True)
        ]

    def tree(self, batch: Any) -> trees.Tree:
        """Returns the batch's structure, with symbols for the numbers that vary."""
        _, tree = trees.flatten(batch)
        return trees.map_values(tree, lambda path, value: self.slots.get(Slot(path), value))


def slots_of(batch: Any) -> dict[Slot, int | float]:
    """Returns the value of every dim and every number of a batch."""
    tensors, tree = trees.flatten(batch)
    shapes = zip(trees.paths(tree), (tensor.shape for tensor in tensors), strict=True)
    found: dict[Slot, Any] = {
        Slot(path, dim): size for path, shape in shapes for dim, size in enumerate(shape)
    }
    numbers = trees.values_in(trees.map_values(tree, lambda path, value: (Slot(path), value)))
    return found | {slot: value for slot, value in numbers if kind_of(value)}


def bind(pairs: Iterable[tuple[Any, Any]], values: dict[str, Any]) -> bool:
    """Adds to `values` what makes each expression equal its number, and returns whether it can.

    A symbol gets its value from the first expression that is a multiple of it. So `[(4 * S, 32), (S
    + 1, 9)]` sets `S` to 8 and returns True.
    """
    derived = []
    for declared, actual in pairs:
        if type(declared) is int and type(actual) is int:  # as most dims are
            if declared != actual:
                return False
            continue
        if kind_of(actual) is not (float if isinstance(declared, Number) else int):
            return False
        symbol, factor = as_multiple(declared)
        if symbol is None or symbol.name in values:
            derived.append((declared, actual))
        elif isinstance(symbol, Number):
            values[symbol.name] = float(actual)
        else:
            value, remainder = divmod(actual, factor)
            most = actual if symbol.max is None else symbol.max
            if remainder or not symbol.min <= value <= most:
                return False
            values[symbol.name] = value
    return all(evaluate(declared, values) == actual for declared, actual in derived)


def as_multiple(value: Any) -> tuple[Symbol | Number | None, int]:
    """Returns the symbol and the factor of `factor * symbol`, and else None and 1."""
    if isinstance(value, Symbol | Number):
        return value, 1
    match list(terms_of(value).items()):
        case [((Symbol() as symbol,), factor)]:
            return symbol, factor
        case _:
            return None, 1
