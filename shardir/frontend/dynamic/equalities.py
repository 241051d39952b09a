"""Solving a trace's equations between symbols.

The IR takes two sizes to be equal only if they are spelled alike. So where a trace has assumed `T == S - 1`, or that 4
divides `S`, one symbol is replaced and the model is traced again.
"""

from collections.abc import Collection, Iterator
from typing import Any

from shardir.dialects.sizes import Guard, Symbol, ceildiv, substitute, symbols_in
from shardir.dialects.sizes.expr import Call, Symbolic
from shardir.dialects.sizes.polynomials import terms_of


def solution(guard: Guard, dims: Collection[Symbol]) -> dict[str, Any]:
    """A replacement for one symbol that makes a guard always hold, or none. `dims` are the symbols of the shapes."""
    if guard.relation == "eq":
        for symbol, value in _candidates(guard.size, dims):
            if substitute(guard.size, {symbol.name: value}) == 0:
                return {symbol.name: value}
    return {}


def _candidates(size: Any, dims: Collection[Symbol]) -> Iterator[tuple[Symbol, Any]]:
    """From the one that leaves the most freedom to the one that leaves none."""
    symbols = [symbol for symbol in symbols_in(size) if isinstance(symbol, Symbol)]
    symbols.sort(
        key=lambda symbol: (symbol not in dims, symbol.max is None, symbol.name), reverse=True
    )
    for symbol in symbols:
        slope = terms_of(size).get((symbol,), 0)
        rest = (size - slope * symbol) * -slope
        if abs(slope) == 1 and all(
            other in dims and other is not symbol for other in symbols_in(rest)
        ):
            yield symbol, rest
    in_shapes = [symbol for symbol in symbols if symbol in dims]
    yield from ((a, b) for a in symbols for b in in_shapes if a is not b and a.example == b.example)
    for symbol in in_shapes:
        yield from (
            (symbol, _multiple(symbol, n))
            for n in sorted(_divisors_in(size))
            if symbol.example % n == 0
        )
    yield from ((symbol, symbol.example) for symbol in in_shapes if not _has_calls(size))


def _multiple(symbol: Symbol, factor: int) -> Any:
    most = None if symbol.max is None else symbol.max // factor
    return factor * Symbol(symbol.name, symbol.example // factor, ceildiv(symbol.min, factor), most)


def _divisors_in(value: Any) -> set[int]:
    found = {divisor for part in _parts_of(value) for divisor in _divisors_in(part)}
    if isinstance(value, Call) and value.function == "floordiv" and isinstance(value.args[1], int):
        found.add(value.args[1])
    return found


def _has_calls(size: Any) -> bool:
    """`S // 16 == 2` holds for 16 lengths, so it stays a guard."""
    return any(isinstance(atom, Call) for product in terms_of(size) for atom in product)


def _parts_of(value: Any) -> tuple[Any, ...]:
    return value.parts if isinstance(value, Symbolic) else value if isinstance(value, tuple) else ()
