"""The trace of `export(dynamic=...)`, whose program must hold every guard in its own text."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardir.frontend.dynamic.history import History
from shardir.frontend.dynamic.named_dims import named_dims, require_within
from shardir.frontend.dynamic.symbolic_trace import Tracer, trace_with_symbols
from shardir.frontend.traced_step import TracedStep
from shardir.frontend.tracing.sources import error_on_line
from shardir.frontend.tracing.variables import slots_of


def trace_named_dims(trace: Tracer, batch: Any, dynamic: bool | Mapping[Any, Any]) -> TracedStep:
    """No other program could take over, so a dim that is named must stay dynamic. With True, none need to."""
    named, observed = named_dims(batch, dynamic), slots_of(batch)
    for slot, bounds in named.items():
        require_within(slot, observed[slot], bounds)
    history = History(named)
    history.observe(observed)
    outcome = trace_with_symbols(
        trace, replace(history.variables(observed, named), stands_alone=True)
    )
    for slot, cause in outcome.fixed.items() if dynamic is not True else ():
        reason = "needs it as a plain number" if cause.is_conversion else "allows only one size"
        message = f"dynamic= lets {slot} vary, but this code {reason}; leave it out, and export a program for each size"
        raise error_on_line(message, *cause.position)
    return outcome.traced
