"""Symbols for the `?` dims of a file's arguments.

A file need not say which of them are equal, so each starts as a symbol of its own, with an example that no other has.
An op that rejects its operands has just found some condition on them false. The file is then read again with that
condition required: an equation removes a symbol where it can, and anything else becomes a guard.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from shardir.dialects.dist.layout import Shape
from shardir.dialects.sizes import Expr, Guard, Size, Symbol, Values, bounds, substitute, symbols_in
from shardir.dialects.sizes.division import common_atoms, constant_factor
from shardir.dialects.sizes.expr import Call
from shardir.dialects.sizes.guards import RELATIONS
from shardir.dialects.sizes.polynomials import terms_of
from shardir.errors import ShardirError
from shardir.interop.assumptions import compare, negated

T = TypeVar("T")

_EXAMPLES = (37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97)
"""Primes, so that no condition holds by chance, and large enough for most kernels and strides."""
_MAX_WRONG_GUESSES = 30
_MAX_TRIED_EXAMPLES = 4000


def new_symbol(index: int, least: int = 1, most: int | None = None) -> Symbol:
    example = max(_EXAMPLES[index % len(_EXAMPLES)], least)
    return Symbol(f"s{index}", example if most is None else min(example, most), least, most)


class MisfitError(Exception):
    """The op at `position` could not be read at some sizes. `assumed` is what was found of them until then."""

    def __init__(self, error: ShardirError, position: int, assumed: Sequence[Guard]) -> None:
        self.error, self.position, self.assumed = error, position, assumed


@dataclass(frozen=True)
class Sizes:
    """The shapes of the arguments, and the conditions that they do not show."""

    shapes: tuple[Shape, ...]
    required: tuple[Guard, ...] = ()

    @property
    def symbols(self) -> list[Any]:
        return symbols_in(self.shapes)

    def requiring(self, guard: Guard) -> Sizes | None:
        """None if no example satisfies it together with the others."""
        solution = _solution(guard) if guard.relation == "eq" else None
        sizes = Sizes(self.shapes, (*self.required, guard))
        if solution:
            symbol, value = solution
            limits = [value - symbol.min, *([] if symbol.max is None else [symbol.max - value])]
            sizes = sizes._substituted({symbol.name: value}, limits)
        return sizes and sizes._with_valid_examples()

    def _substituted(self, values: Values, at_least_0: Sequence[Size] = ()) -> Sizes | None:
        guards = [(substitute(size, values), relation) for size, relation in self.required]
        conditions = [_condition(*guard) for guard in (*guards, *((size, "ge") for size in at_least_0))]
        required = tuple(dict.fromkeys(guard for guard in conditions if isinstance(guard, Guard)))
        return None if any(guard is False for guard in conditions) else Sizes(substitute(self.shapes, values), required)

    def _with_valid_examples(self) -> Sizes | None:
        examples, rng = {symbol.name: symbol.example for symbol in self.symbols}, random.Random(0)
        for _ in range(_MAX_TRIED_EXAMPLES):
            broken = next((guard for guard in self.required if not guard.holds(examples)), None)
            if broken is None:
                return self._substituted({s.name: Symbol(s.name, examples[s.name], s.min, s.max) for s in self.symbols})
            symbol = rng.choice(symbols_in(broken.size))
            examples[symbol.name] = _nearby_value(symbol, broken, examples, rng)
        return None


def solve(sizes: Sizes, read: Callable[[Sizes], T]) -> T:
    """Searches, depth first, for sizes at which `read` raises no `MisfitError`."""
    pending: list[tuple[int, Iterator[Sizes]]] = [(0, iter([sizes]))]
    misfits: list[MisfitError] = []
    while pending and len(misfits) < _MAX_WRONG_GUESSES + 2 * len(sizes.symbols):
        reached, alternatives = pending[-1]
        if (tried := next(alternatives, None)) is None:
            pending.pop()
            continue
        try:
            return read(tried)
        except MisfitError as misfit:
            misfits.append(misfit)
            if misfit.position >= reached:
                pending.append((misfit.position, _alternatives(tried, misfit.assumed)))
    raise max(misfits, key=lambda misfit: misfit.position).error


def _alternatives(sizes: Sizes, assumed: Sequence[Guard]) -> Iterator[Sizes]:
    """The latest decision is the likeliest cause. That a size is 1 comes last, since a `?` seldom means that."""
    opposites = [negated(guard) for guard in reversed(assumed) if guard not in sizes.required]
    for guard in sorted(opposites, key=_asks_for_1):
        if isinstance(guard, Guard) and guard.relation != "ne" and (found := sizes.requiring(guard)):
            yield found


def _asks_for_1(guard: Any) -> bool:
    return guard.holds({symbol.name: 1 for symbol in symbols_in(guard.size)}) and len(symbols_in(guard.size)) == 1


def _condition(size: Size, relation: str) -> Any:
    if not isinstance(size, Expr):
        return RELATIONS[relation](size, 0)
    return negated(compare("eq", size, 0)) if relation == "ne" else compare(relation, size, 0)


def _solution(equation: Guard) -> tuple[Symbol, Size] | None:
    """A symbol, and what it must be."""
    size = equation.size
    size //= math.prod(atom for atom in common_atoms(size) if bounds(atom)[0] > 0) * constant_factor(size)
    for atom in (product[0] for product in terms_of(size) if len(product) == 1):
        if isinstance(atom, Call) and atom.function == "max" and any(arg - atom in (size, -size) for arg in atom.args):
            size = atom.args[0] - atom.args[1]  # that is how a file checks a broadcast
    found: list[tuple[Any, Size]] = []
    symbols: list[Any] = symbols_in(size)
    for symbol in sorted(symbols, key=lambda symbol: (len(symbol.name), symbol.name), reverse=True):
        slope = terms_of(size).get((symbol,), 0)
        rest = size - slope * symbol
        if slope and symbol not in symbols_in(rest) and -rest // slope * slope == -rest:
            found.append((symbol, -rest // slope))
        for multiple in (abs(count) for count in terms_of(rest).values() if abs(count) > 1):
            if symbol % multiple in (size, -size):
                found.append((symbol, multiple * Symbol(symbol.name, symbol.example)))
    return min(found, key=lambda solution: bounds(solution[1])[0] < 1, default=None)


def _nearby_value(symbol: Any, guard: Guard, examples: Values, rng: random.Random) -> int:
    """One that satisfies the guard while the other symbols stay, or else a small one, to give them room."""
    now = examples[symbol.name]
    constants = (abs(count) + step for count in terms_of(guard.size).values() for step in (0, 1))
    values = itertools.chain(sorted(range(2, 130), key=lambda value: abs(value - now)), constants, [1])
    allowed = [value for value in values if symbol.min <= value <= (symbol.max or value)] or [now]
    fitting = (value for value in allowed if guard.holds({**examples, symbol.name: value}))
    return next(fitting, None) or rng.choice(sorted(allowed)[:12])
