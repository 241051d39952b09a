"""Falling back to fixed sizes and numbers when a trace with symbols does not compile."""

from collections.abc import Callable
from typing import Any, TypeVar

from shardir.comm.groups import PeerError
from shardir.comm.world import World
from shardir.session.compiler import on_every_rank
from shardir.session.traces.cache import Selection, TraceCache
from shardir.session.traces.source import Mode

T = TypeVar("T")


def compile_or_fix_symbols(
    compile_: Callable[[Selection], T],
    traces: TraceCache,
    world: World,
    selection: Selection,
    batch: Any,
    mode: Mode,
) -> tuple[Selection, T]:
    """Returns the trace that has compiled, and what `compile_` gave for it. Collective.

    That is `selection`, or else a new trace without symbols. A compile fails on all ranks or on
    none, so they all fall back together.
    """
    variables = selection.guard.inputs.variables
    try:
        compiled = compile_(selection)
    except Exception as error:
        has_symbols = selection.traced and selection.traced.symbols
        if not has_symbols or isinstance(error, PeerError | Warning):
            raise
        traces.forget(selection.guard)
        selection = select_without_symbols(traces, world, batch, mode)
        compiled = compile_(selection)
        traces.dynamism.give_up(variables, error)
    else:
        traces.dynamism.note_compiled(variables)
    return selection, compiled


def select_without_symbols(traces: TraceCache, world: World, batch: Any, mode: Mode) -> Selection:
    """Returns a new trace that holds for just this batch's sizes and numbers. Collective."""
    return on_every_rank(world, lambda: traces.select_fixed(batch, mode))
