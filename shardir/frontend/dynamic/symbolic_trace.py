"""Tracing with symbols, until no more of them turn out to be fixed, or tied to one another."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from shardir.dialects.sizes import Guard, Number, Symbol, symbols_in
from shardir.frontend.dynamic.equalities import solution
from shardir.frontend.dynamic.overrides import KeepingSymbols
from shardir.frontend.guards.snapshot import Snapshot
from shardir.frontend.traced_step import TracedStep
from shardir.frontend.tracing.readings import Reading
from shardir.frontend.tracing.sources import position_here
from shardir.frontend.tracing.tape import symbols_behind
from shardir.frontend.tracing.variables import Slot, Variables
from shardir.interop.assumptions import Assumptions, Cause, compare
from shardir.interop.private.sym_composites import symbolic_composites
from shardir.interop.private.sym_nodes import to_torch
from shardir.interop.private.sym_numbers import passing_for_plain
from shardir.interop.private.tracing import python_dispatcher
from shardir.support.errors import ShardirError

Tracer = Callable[[Variables], TracedStep]


class Outcome(NamedTuple):
    traced: TracedStep
    fixed: dict[Slot, Cause]
    """The slots that have lost their symbol, since the trace holds for only one value of them."""


def trace_with_symbols(
    trace: Tracer, variables: Variables, state: Snapshot | None = None
) -> Outcome:
    """`state` has the numbers in Python state, if any of them are among the variables."""
    if not any(slot.dim is not None for slot in variables.slots) or variables.decomposes:
        return _solved(trace, variables, state)
    second = replace(variables, decomposes=True)
    try:
        outcome = _solved(trace, variables, state)
    except ShardirError as error:
        with suppress(ShardirError):
            return _solved(trace, second, state)
        raise error from error.__cause__
    if any(cause.is_conversion and slot.dim is not None for slot, cause in outcome.fixed.items()):
        with suppress(ShardirError):
            return min(outcome, _solved(trace, second, state), key=lambda each: len(each.fixed))
    return outcome


def _solved(trace: Tracer, variables: Variables, state: Snapshot | None) -> Outcome:
    fixed: dict[Slot, Cause] = {}
    while variables:
        assumptions = Assumptions(position_here)
        try:
            traced = _attempt(trace, variables, assumptions, state)
        except ShardirError:
            # With a symbol gone, the code that could not take it may work.
            if (simpler := _simplified(variables, assumptions, [], fixed)) == variables:
                raise
        else:
            if (
                simpler := _simplified(variables, assumptions, traced.trace.readings, fixed)
            ) == variables:
                traced.guards = list(assumptions.guards)
                return Outcome(traced, fixed)
        variables = simpler
    return Outcome(trace(Variables()), fixed)


def _attempt(
    trace: Tracer, variables: Variables, assumptions: Assumptions, state: Snapshot | None
) -> TracedStep:
    with ExitStack() as stack:
        for context in (
            assumptions.recording(),
            passing_for_plain(),
            symbolic_composites(),
            KeepingSymbols(),
        ):
            stack.enter_context(context)
        if variables.decomposes:
            stack.enter_context(python_dispatcher())
        if state is not None:
            numbers = {
                str(slot): to_torch(value)
                for slot, value in variables.slots.items()
                if not slot.in_batch
            }
            stack.enter_context(state.with_numbers(numbers))
        return trace(variables)


def _simplified(
    variables: Variables,
    assumptions: Assumptions,
    readings: list[Reading],
    fixed: dict[Slot, Cause],
) -> Variables:
    """Applies every solution that does not depend on an earlier one, and adds to `fixed`."""
    dims = symbols_in([value for slot, value in variables.slots.items() if slot.dim is not None])
    guards = sorted(assumptions.guards.items(), key=lambda item: not item[1].is_conversion)
    found = [(solution(guard, dims), cause) for guard, cause in guards]  # pyright: ignore[reportArgumentType]
    found += [(_examples_of_floats(guard), cause) for guard, cause in guards if cause.is_conversion]
    found += [
        (_fixed_by(reading), Cause(reading.position, is_conversion=True)) for reading in readings
    ]
    replaced: set[str] = set()
    for values, cause in found:
        if values and replaced.isdisjoint(
            [*values, *(symbol.name for symbol in symbols_in([*values.values()]))]
        ):
            replaced.update(values)
            before, variables = variables, variables.substituted(values)
            fixed.update(
                dict.fromkeys((slot for slot in before.slots if slot not in variables.slots), cause)
            )
    return variables


def _examples_of_floats(guard: Guard) -> dict[str, Any]:
    """Only for a guard that says that a float has its present value. `int(ratio * 10)` leaves it room."""
    symbol, *others = symbols_in(guard)
    is_fixed = (
        isinstance(symbol, Number) and not others and guard == compare("eq", symbol, symbol.example)
    )
    return {symbol.name: symbol.example} if is_fixed else {}


def _fixed_by(reading: Reading) -> dict[str, Any]:
    """The symbols with which the values that Python has seen change at once."""
    symbols = symbols_behind(reading.values)
    examples = {symbol.name: symbol.example for symbol in symbols}
    return {
        symbol.name: symbol.example
        for symbol in symbols
        if not any(reading.holds(examples | {symbol.name: value}) for value in _neighbours(symbol))
    }


def _neighbours(symbol: Symbol | Number) -> list[float]:
    step = 1 if isinstance(symbol, Symbol) else abs(symbol.example) * 1e-3 + 1e-6
    return [symbol.example + step, symbol.example - step]
