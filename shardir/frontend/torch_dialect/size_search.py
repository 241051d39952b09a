"""Finds symbols for the `?` dims of a file's arguments, such that all its ops fit together.

A file need not say which of those dims are equal. So each starts as a symbol of its own, with an
example value that no other has. An op that rejects its operands has just found some condition on
them false. The file is then read again with that condition required: an equation removes a symbol
where it can, and anything else becomes a guard.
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
from shardir.interop.assumptions import compare, negated
from shardir.support.errors import ShardirError

T = TypeVar("T")

_EXAMPLES = (37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97)
"""Primes, so that no condition holds by chance, and large enough for most kernels and strides."""
_MAX_WRONG_GUESSES = 30
_MAX_TRIED_EXAMPLES = 4000


def new_symbol(index: int, least: int = 1, most: int | None = None) -> Symbol:
    """Returns the symbol `s<index>`, for sizes from `least` to `most`."""
    example = max(_EXAMPLES[index % len(_EXAMPLES)], least)
    return Symbol(f"s{index}", example if most is None else min(example, most), least, most)


class MisfitError(Exception):
    """The op at `position` could not be read at some sizes.

    `assumed` has the conditions that were found to hold for those sizes until then.
    """

    def __init__(self, error: ShardirError, position: int, assumed: Sequence[Guard]) -> None:
        self.error = error
        self.position = position
        self.assumed = assumed


@dataclass(frozen=True)
class ArgumentSizes:
    """One guess at the shapes of the arguments, with the conditions that the shapes do not show."""

    shapes: tuple[Shape, ...]
    required: tuple[Guard, ...] = ()

    @property
    def symbols(self) -> list[Any]:
        return symbols_in(self.shapes)

    def requiring(self, guard: Guard) -> ArgumentSizes | None:
        """Returns these sizes narrowed so that `guard` holds, or None if no example fits then."""
        solution = _solution(guard) if guard.relation == "eq" else None
        sizes = ArgumentSizes(self.shapes, (*self.required, guard))
        if solution:
            symbol, value = solution
            limits = [value - symbol.min]  # the symbol goes, but its range must still hold
            if symbol.max is not None:
                limits.append(symbol.max - value)
            sizes = sizes._substituted({symbol.name: value}, limits)
        return sizes and sizes._with_valid_examples()

    def _substituted(self, values: Values, at_least_0: Sequence[Size] = ()) -> ArgumentSizes | None:
        """Returns these sizes with symbols replaced, or None if that makes a condition false."""
        conditions = [
            _condition(substitute(size, values), relation) for size, relation in self.required
        ]
        conditions += [_condition(size, "ge") for size in at_least_0]
        if any(condition is False for condition in conditions):
            return None
        undecided = dict.fromkeys(each for each in conditions if isinstance(each, Guard))
        return ArgumentSizes(substitute(self.shapes, values), tuple(undecided))

    def _with_valid_examples(self) -> ArgumentSizes | None:
        """Returns these sizes with examples that meet all conditions, or None if none are found.

        It keeps changing one symbol of a broken condition, chosen at random.
        """
        examples = {symbol.name: symbol.example for symbol in self.symbols}
        rng = random.Random(0)
        for _ in range(_MAX_TRIED_EXAMPLES):
            broken = next((guard for guard in self.required if not guard.holds(examples)), None)
            if broken is None:
                renewed = [Symbol(s.name, examples[s.name], s.min, s.max) for s in self.symbols]
                return self._substituted({symbol.name: symbol for symbol in renewed})
            symbol = rng.choice(symbols_in(broken.size))
            examples[symbol.name] = _nearby_value(symbol, broken, examples, rng)
        return None


def solve(sizes: ArgumentSizes, read: Callable[[ArgumentSizes], T]) -> T:
    """Returns `read(sizes)` for the first sizes at which that raises no `MisfitError`.

    The search is depth first, and follows only guesses that got at least as far into the file as
    the guess that they came from. If it fails, it raises the error that came latest in the file.
    """
    pending: list[tuple[int, Iterator[ArgumentSizes]]] = [(0, iter([sizes]))]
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


def _alternatives(sizes: ArgumentSizes, assumed: Sequence[Guard]) -> Iterator[ArgumentSizes]:
    """Yields the guesses to try after a failure: each with one assumption turned round.

    The latest assumption is the likeliest cause. That a size is 1 comes last, since a `?` seldom
    means that.
    """
    opposites = [negated(guard) for guard in reversed(assumed) if guard not in sizes.required]
    for guard in sorted(opposites, key=_asks_for_1):
        if (
            isinstance(guard, Guard)
            and guard.relation != "ne"
            and (found := sizes.requiring(guard))
        ):
            yield found


def _asks_for_1(guard: Any) -> bool:
    symbols = symbols_in(guard.size)
    return len(symbols) == 1 and guard.holds({symbols[0].name: 1})


def _condition(size: Size, relation: str) -> Any:
    """Returns `size RELATION 0` as a guard, or as a bool if it does not depend on symbols."""
    if not isinstance(size, Expr):
        return RELATIONS[relation](size, 0)
    return negated(compare("eq", size, 0)) if relation == "ne" else compare(relation, size, 0)


def _solution(equation: Guard) -> tuple[Symbol, Size] | None:
    """Solves an equation for one of its symbols. Returns it and its value, or None."""
    size = _simplified(equation.size)
    symbols: list[Any] = symbols_in(size)
    # Later symbols give way to earlier ones. By length first, "s10" comes after "s9".
    latest_first = sorted(symbols, key=lambda symbol: (len(symbol.name), symbol.name), reverse=True)
    found = [(symbol, value) for symbol in latest_first for value in _roots(size, symbol)]

    def may_be_below_1(solution: tuple[Symbol, Size]) -> bool:
        return bounds(solution[1])[0] < 1

    return min(found, key=may_be_below_1, default=None)


def _simplified(size: Size) -> Size:
    """Returns a simpler expression to set to zero in place of `size`."""
    positive_factors = math.prod(atom for atom in common_atoms(size) if bounds(atom)[0] > 0)
    size //= positive_factors * constant_factor(size)
    lone_atoms = [product[0] for product in terms_of(size) if len(product) == 1]
    for atom in lone_atoms:
        if not isinstance(atom, Call) or atom.function != "max":
            continue
        # A file checks a broadcast as `max(a, b) == a`, which is taken to mean `a == b`.
        if any(arg - atom in (size, -size) for arg in atom.args):
            size = atom.args[0] - atom.args[1]
    return size


def _roots(size: Size, symbol: Any) -> Iterator[Size]:
    """Yields values for `symbol` that make `size` zero."""
    slope = terms_of(size).get((symbol,), 0)
    rest = size - slope * symbol
    is_linear = slope and symbol not in symbols_in(rest)
    if is_linear and -rest // slope * slope == -rest:
        yield -rest // slope
    for multiple in map(abs, terms_of(rest).values()):
        if multiple > 1 and symbol % multiple in (size, -size):  # as in `s % 4 == 0`
            yield multiple * Symbol(symbol.name, symbol.example)


def _nearby_value(symbol: Any, guard: Guard, examples: Values, rng: random.Random) -> int:
    """Returns a new example for `symbol`, near its present one, at which `guard` holds.

    If there is none while the other symbols stay, it returns a small one, to give them room.
    """
    now = examples[symbol.name]
    constants = (abs(count) + step for count in terms_of(guard.size).values() for step in (0, 1))
    nearest_first = sorted(range(2, 130), key=lambda value: abs(value - now))
    values = itertools.chain(nearest_first, constants, [1])
    allowed = [value for value in values if symbol.min <= value <= (symbol.max or value)] or [now]
    fitting = (value for value in allowed if guard.holds({**examples, symbol.name: value}))
    return next(fitting, None) or rng.choice(sorted(allowed)[:12])
