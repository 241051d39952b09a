"""Solving a trace's equations between symbols.

The IR takes two sizes to be equal only if they are spelled alike. So where a trace has assumed `T
== S - 1`, or that 4 divides `S`, one symbol is replaced and the model is traced again.
"""

from collections.abc import Collection, Iterator
from typing import Any

from shardir.dialects.sizes import Guard, Symbol, ceildiv, substitute, symbols_in
from shardir.dialects.sizes.expr import Call, Symbolic
from shardir.dialects.sizes.polynomials import terms_of


def solution(guard: Guard, dims: Collection[Symbol]) -> dict[str, Any]:
    """Returns a replacement for one symbol that makes a guard always hold, or an empty dict.

    `T == S - 1` gives `{"T": S - 1}`. `dims` are the symbols that stand for dims, and not numbers.
    """
    if guard.relation == "eq":
        for symbol, value in _candidates(guard.size, dims):
            if substitute(guard.size, {symbol.name: value}) == 0:
                return {symbol.name: value}
    return {}


def _candidates(size: Any, dims: Collection[Symbol]) -> Iterator[tuple[Symbol, Any]]:
    """Yields replacements that may make `size` zero. Those that leave most freedom come first."""
    symbols = [symbol for symbol in symbols_in(size) if isinstance(symbol, Symbol)]
    # Numbers are replaced before dims, and symbols with no upper bound before those with one.
    symbols.sort(key=lambda each: (each not in dims, each.max is None, each.name), reverse=True)
    in_shapes = [symbol for symbol in symbols if symbol in dims]

    # A symbol with a factor of 1 or -1 can be solved for.
    for symbol in symbols:
        slope = terms_of(size).get((symbol,), 0)
        rest = (size - slope * symbol) * -slope
        is_of_other_dims = all(other in dims and other is not symbol for other in symbols_in(rest))
        if abs(slope) == 1 and is_of_other_dims:
            yield symbol, rest
    # Two symbols with equal examples may be the same.
    for symbol in symbols:
        for other in in_shapes:
            if symbol is not other and symbol.example == other.example:
                yield symbol, other
    # A dim that is divided may have to be a multiple of the divisor.
    for symbol in in_shapes:
        for divisor in sorted(_divisors_in(size)):
            if symbol.example % divisor == 0:
                yield symbol, _multiple(symbol, divisor)
    # Else a dim is fixed. But `S // 16 == 2` holds for 16 lengths, so it stays a guard.
    if not _has_calls(size):
        for symbol in in_shapes:
            yield symbol, symbol.example


def _multiple(symbol: Symbol, factor: int) -> Any:
    """Returns `factor` times a new symbol of the same name, with the old example and range."""
    most = None if symbol.max is None else symbol.max // factor
    return factor * Symbol(symbol.name, symbol.example // factor, ceildiv(symbol.min, factor), most)


def _divisors_in(value: Any) -> set[int]:
    found = {divisor for part in _parts_of(value) for divisor in _divisors_in(part)}
    if isinstance(value, Call) and value.function == "floordiv" and isinstance(value.args[1], int):
        found.add(value.args[1])
    return found


def _has_calls(size: Any) -> bool:
    """Returns whether an expression is more than a polynomial, as with `//` or `min`."""
    return any(isinstance(atom, Call) for product in terms_of(size) for atom in product)


def _parts_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Symbolic):
        return value.parts
    return value if isinstance(value, tuple) else ()
