"""The kinds of symbolic value.

A size is a plain `int` or an `Expr`, which is a polynomial in normal form over symbols and calls
such as `floordiv`. Equal expressions are one object, so `==` means "equal whatever the symbols
are", and is as fast as for ints. What would need a symbol's value raises a `SymbolicError`, unless
the symbols' bounds decide it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn, Self

from shardir.support.errors import ShardirError

# To the type checker an `Expr` is an int and a `Real` a float, so that most code need not mention
# them. At run time
# they are not, or `range(size)` would silently take some fixed value.
if TYPE_CHECKING:
    _Int = int
    _Float = float
else:
    _Int = _Float = object

_interned: dict[tuple[Any, ...], Any] = {}


class SymbolicError(ShardirError):
    """The compiler needed a value that is known only when a step runs."""

    def __init__(self, question: str) -> None:
        super().__init__(
            f"{question} is known only when the step runs; compile for fixed shapes instead"
        )


class Symbolic:
    """An immutable value that depends on symbols.

    `operators.py` gives it arithmetic, comparisons and its text.
    """

    parts: tuple[Any, ...]

    def __new__(cls, *parts: Any) -> Self:
        key = (cls, parts, *map(type, parts))  # the types tell 1 from 1.0
        if (known := _interned.get(key)) is None:
            made = object.__new__(cls)
            made.parts = parts
            known = _interned.setdefault(key, made)
        return known

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts

    def __index__(self) -> NoReturn:
        raise SymbolicError(f"the value of {self}")


class Expr(Symbolic, _Int):  # pyright: ignore[reportIncompatibleMethodOverride]
    """An integer that depends on symbols."""


Size = int | Expr
"""An integer, or an expression of symbols that stands for one."""


class Symbol(Expr):
    """An integer that each step supplies, within bounds. Estimates use its `example`."""

    def __new__(cls, name: str, example: int, min: int = 1, max: int | None = None) -> Self:
        if example < min or (max is not None and example > max):
            raise ShardirError(
                f"the example of {name}, {example}, is outside its bounds, {min} to {max or 'any'}"
            )
        return Symbolic.__new__(cls, name, example, min, max)

    name = property(lambda self: self.parts[0])
    example = property(lambda self: self.parts[1])
    min = property(lambda self: self.parts[2])
    max = property(lambda self: self.parts[3])


class Call(Expr):
    """One of `FUNCTIONS` on arguments.

    The functions in `calls.py` make them, in their simplest form.
    """

    function = property(lambda self: self.parts[0])
    args = property(lambda self: self.parts[1:])


class Polynomial(Expr):
    """Its `parts` are terms: pairs of a product of symbols and calls, and a coefficient.

    See `polynomials.py`.
    """


class Real(Symbolic, _Float):  # pyright: ignore[reportIncompatibleMethodOverride]
    """A float that depends on symbols, such as `1 / S`.

    It is never simplified, so it rounds as it was written.
    """


class Number(Real):
    """A float that each step supplies, such as a temperature."""

    def __new__(cls, name: str, example: float) -> Self:
        return Symbolic.__new__(cls, name, float(example))

    name = property(lambda self: self.parts[0])
    example = property(lambda self: self.parts[1])


class RealCall(Real):
    """A float that a named function gives, such as `sqrt(n)`."""

    function = property(lambda self: self.parts[0])
    args = property(lambda self: self.parts[1:])


def is_static(sizes: Iterable[object]) -> bool:
    """Returns whether none of some sizes has a symbol."""
    return not any(isinstance(size, Symbolic) for size in sizes)
