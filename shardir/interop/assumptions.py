"""Conditions on symbols, and the record of how a trace has decided them.

Python cannot branch on a symbol. So a condition is decided as the symbols' examples have it, and
the outcome becomes a guard: the trace stands for the model only at sizes for which all its guards
hold.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from shardir.dialects.sizes import (
    Expr,
    Real,
    Symbolic,
    SymbolicError,
    bounds,
    estimate,
    floor,
    is_static,
    minimum,
    symbols_in,
)
from shardir.dialects.sizes.guards import RELATIONS, Guard

Position = tuple[str, int]
"""A file and a line."""


@dataclass(frozen=True)
class Junction:
    """A condition that holds if all of its parts do, or without `needs_all` if any does."""

    needs_all: bool
    parts: tuple[Condition, ...]


Condition = bool | Guard | Junction


class Cause(NamedTuple):
    """Why a guard was made."""

    position: Position
    is_conversion: bool
    """The code took a plain number, as `range(size)` does, and did not merely compare."""


class Assumptions:
    """The guards of one trace. `position` tells which line of the model is running."""

    def __init__(self, position: Callable[[], Position] = lambda: ("", 0)) -> None:
        self.guards: dict[Guard, Cause] = {}
        self.position = position

    @contextmanager
    def recording(self) -> Generator[None]:
        """Has the decisions that this thread makes in the block add their guards here."""
        outer = _thread.active
        _thread.active = self
        try:
            yield
        finally:
            _thread.active = outer


class _Thread(threading.local):
    active: Assumptions | None = None


_thread = _Thread()


def is_symbolic_trace() -> bool:
    """Returns whether this thread is tracing with symbols in place of sizes or numbers."""
    return _thread.active is not None


def decide(condition: Condition, *, is_conversion: bool = False) -> bool:
    """Returns a condition's outcome at the examples, which the trace assumes from now on."""
    if isinstance(condition, bool):
        return condition
    outcome = at_examples(condition)
    assume(_reasons(condition if outcome else negated(condition)), is_conversion=is_conversion)
    return outcome


def assume(guards: Iterable[Guard], *, is_conversion: bool = False) -> None:
    """Adds guards to the trace that is under way. Raises a `SymbolicError` if none is."""
    active = _thread.active
    for guard in guards:
        if active is None:
            raise SymbolicError(f"whether {guard}")
        if guard not in active.guards:
            active.guards[guard] = Cause(active.position(), is_conversion)


def fixed(value: Any) -> Any:
    """Returns a value's example as a plain number. The trace assumes it from now on."""
    if isinstance(value, Real):
        for symbol in symbols_in(value):
            decide(compare("eq", symbol, symbol.example), is_conversion=True)
    elif isinstance(value, Symbolic):
        decide(compare("eq", value, estimate(value)), is_conversion=True)
    return estimate(value)


def is_at_most(a: Any, b: Any) -> bool:
    """Returns whether `a <= b` at the examples, which the trace assumes from now on."""
    return decide(compare("ge", b, a))


@lru_cache(maxsize=1 << 14, typed=True)
def compare(relation: str, a: Any, b: Any) -> Condition:
    """Returns the condition `a == b` for "eq", or `a >= b` for "ge". It decides nothing.

    That is a bool if the symbols' bounds settle it. The other comparisons are negations of these.
    """
    if is_static((a, b)):
        return RELATIONS[relation](a, b)
    difference = 0 if a is b else a - b
    if isinstance(difference, Real):  # guards are on integers, and rounding down keeps the sign
        difference = floor(difference)
        if relation == "eq":
            difference = minimum(difference, floor(b - a))
    lowest, highest = bounds(difference)
    is_settled = highest < 0 or lowest > 0 or lowest == highest
    if is_settled or (relation == "ge" and lowest == 0):
        return RELATIONS[relation](lowest, 0)
    assert isinstance(difference, Expr)
    return Guard(difference, relation)


def negated(condition: Condition) -> Condition:
    """Returns the condition that holds exactly where this one does not."""
    if isinstance(condition, bool):
        return not condition
    if isinstance(condition, Junction):
        return Junction(not condition.needs_all, tuple(map(negated, condition.parts)))
    size: Any = condition.size
    if condition.relation == "ge":
        return Guard(-size - 1, "ge")
    return Guard(size, "ne" if condition.relation == "eq" else "eq")


def joined(a: Condition, b: Condition, *, needs_all: bool) -> Condition:
    """Returns the condition `a and b`, or without `needs_all` the condition `a or b`."""
    for one, other in ((a, b), (b, a)):
        if isinstance(one, bool):
            return other if one == needs_all else one
    return Junction(needs_all, (a, b))


def at_examples(condition: Condition) -> bool:
    """Returns whether a condition holds at the symbols' examples, and assumes nothing."""
    if isinstance(condition, bool):
        return condition
    if isinstance(condition, Junction):
        combine = all if condition.needs_all else any
        return combine(map(at_examples, condition.parts))
    return RELATIONS[condition.relation](estimate(condition.size), 0)


def _reasons(condition: Condition) -> list[Guard]:
    """Returns guards that imply a condition which holds at the examples.

    Of alternatives it takes the one with the fewest equalities, since each of those fixes a size.
    """
    if isinstance(condition, Junction):
        reasons = [_reasons(part) for part in condition.parts if at_examples(part)]
        if condition.needs_all:
            return [guard for guards in reasons for guard in guards]
        return min(reasons, key=lambda guards: sum(guard.relation == "eq" for guard in guards))
    return [] if isinstance(condition, bool) else [condition]
