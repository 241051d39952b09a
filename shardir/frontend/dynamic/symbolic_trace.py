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
from shardir.interop.private.fake_tensors import python_dispatcher
from shardir.interop.private.sym_composites import symbolic_composites
from shardir.interop.private.sym_nodes import to_torch
from shardir.interop.private.sym_numbers import passing_for_plain
from shardir.support.errors import ShardirError

Tracer = Callable[[Variables], TracedStep]
"""Traces the model once, with these symbols."""


class TraceWithSymbols(NamedTuple):
    """A trace with as many symbols as the model allows, and why it has not more."""

    traced: TracedStep
    fixed: dict[Slot, Cause]
    """The slots that have lost their symbol, since the trace holds for only one value of them."""


def trace_with_symbols(
    trace: Tracer, variables: Variables, state: Snapshot | None = None
) -> TraceWithSymbols:
    """Traces with as many of `variables` as the model allows.

    If that fails or fixes a dim, it tries again with torch's composite ops decomposed, and returns
    the better outcome. `state` has the numbers in Python state, if any are among the variables.
    """
    if not any(slot.dim is not None for slot in variables.slots) or variables.decomposes:
        return _solved(trace, variables, state)
    decomposing = replace(variables, decomposes=True)
    try:
        outcome = _solved(trace, variables, state)
    except ShardirError as error:
        with suppress(ShardirError):
            return _solved(trace, decomposing, state)
        raise error from error.__cause__
    if any(cause.is_conversion and slot.dim is not None for slot, cause in outcome.fixed.items()):
        with suppress(ShardirError):
            other = _solved(trace, decomposing, state)
            if len(other.fixed) < len(outcome.fixed):
                return other
    return outcome


def _solved(trace: Tracer, variables: Variables, state: Snapshot | None) -> TraceWithSymbols:
    """Traces again and again, until the trace's guards remove no more symbols."""
    fixed: dict[Slot, Cause] = {}
    while variables:
        assumptions = Assumptions(position_here)
        try:
            traced = _attempt(trace, variables, assumptions, state)
        except ShardirError:
            # With a symbol gone, the code that could not take it may work.
            simpler = _simplified(variables, assumptions, [], fixed)
            if simpler == variables:
                raise
        else:
            simpler = _simplified(variables, assumptions, traced.trace.readings, fixed)
            if simpler == variables:
                traced.guards = list(assumptions.guards)
                return TraceWithSymbols(traced, fixed)
        variables = simpler
    return TraceWithSymbols(trace(Variables()), fixed)


def _attempt(
    trace: Tracer, variables: Variables, assumptions: Assumptions, state: Snapshot | None
) -> TracedStep:
    """Traces once with symbols, and adds what the trace assumes of them to `assumptions`."""
    with ExitStack() as stack:
        stack.enter_context(assumptions.recording())
        stack.enter_context(passing_for_plain())
        stack.enter_context(symbolic_composites())
        stack.enter_context(KeepingSymbols())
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
    """Returns `variables` without the symbols that a trace has fixed or tied to others.

    It skips a solution that involves a symbol which it has replaced already. Each slot that becomes
    constant is added to `fixed`.
    """
    sizes = [value for slot, value in variables.slots.items() if slot.dim is not None]
    dims = [symbol for symbol in symbols_in(sizes) if isinstance(symbol, Symbol)]
    guards = sorted(assumptions.guards.items(), key=lambda item: not item[1].is_conversion)
    found = [(solution(guard, dims), cause) for guard, cause in guards]
    found += [(_examples_of_floats(guard), cause) for guard, cause in guards if cause.is_conversion]
    found += [
        (_fixed_by(reading), Cause(reading.position, is_conversion=True)) for reading in readings
    ]
    replaced: set[str] = set()
    for values, cause in found:
        used = (symbol.name for symbol in symbols_in(list(values.values())))
        if values and replaced.isdisjoint([*values, *used]):
            replaced.update(values)
            simpler = variables.substituted(values)
            fixed.update((slot, cause) for slot in variables.slots if slot not in simpler.slots)
            variables = simpler
    return variables


def _examples_of_floats(guard: Guard) -> dict[str, Any]:
    """Returns a float's example, by name, if the guard says that it has exactly that value.

    A guard from `int(ratio * 10)` leaves the float room, and gives an empty dict.
    """
    symbol, *others = symbols_in(guard)
    is_fixed = (
        isinstance(symbol, Number) and not others and guard == compare("eq", symbol, symbol.example)
    )
    return {symbol.name: symbol.example} if is_fixed else {}


def _fixed_by(reading: Reading) -> dict[str, Any]:
    """Returns the example of each symbol that cannot move without changing what Python saw."""
    symbols = symbols_behind(reading.values)
    examples = {symbol.name: symbol.example for symbol in symbols}
    return {
        symbol.name: symbol.example
        for symbol in symbols
        if not any(reading.holds(examples | {symbol.name: value}) for value in _neighbours(symbol))
    }


def _neighbours(symbol: Symbol | Number) -> list[float]:
    """Returns a value just above a symbol's example, and one just below."""
    step = 1 if isinstance(symbol, Symbol) else abs(symbol.example) * 1e-3 + 1e-6
    return [symbol.example + step, symbol.example - step]
