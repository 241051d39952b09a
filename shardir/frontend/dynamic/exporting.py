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
    """Traces with a symbol for each dim that `dynamic` names.

    Raises if the model fixes one of them, since no other program could take over at another size.
    With `dynamic=True`, the model may fix any.
    """
    named = named_dims(batch, dynamic)
    observed = slots_of(batch)
    for slot, bounds in named.items():
        require_within(slot, observed[slot], bounds)
    history = History(named)
    history.observe(observed)
    variables = replace(history.variables(observed, named), stands_alone=True)
    outcome = trace_with_symbols(trace, variables)
    if outcome.fixed and dynamic is not True:
        slot, cause = next(iter(outcome.fixed.items()))
        reason = "needs it as a plain number" if cause.is_conversion else "allows only one size"
        message = (
            f"dynamic= lets {slot} vary, but this code {reason}; leave it out, and export a "
            "program for each size"
        )
        raise error_on_line(message, *cause.position)
    return outcome.traced
