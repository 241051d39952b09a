"""torch's own decompositions, recorded once for each signature."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from shardir.dialects.sizes import Symbolic, symbols_in
from shardir.frontend.tracing.mutation import Functionalizer
from shardir.frontend.tracing.shapes import frozen
from shardir.frontend.tracing.tape import RecordedCall, Value, flat, needed, substitute, unnamed
from shardir.interop.assumptions import Assumptions, assume, is_symbolic_trace
from shardir.interop.private import tracing as internals
from shardir.interop.private.sym_nodes import to_torch
from shardir.interop.private.tracing import OpOverload, schema_of


@dataclass(frozen=True, eq=False)
class Decomposition:
    inputs: list[Value]
    calls: list[RecordedCall]
    outputs: list[Value]
    required: bool
    """The op has no kernel of its own, so these calls are what eager PyTorch runs."""


_recorded: dict[object, tuple[Decomposition | None, Assumptions]] = {}


def decompose(op: OpOverload, args: dict[str, Any]) -> Decomposition | None:
    """torch's decomposition of a call. `args` has a `Value` in place of each tensor."""
    if (key := (op, frozen(list(args.values())))) not in _recorded:
        assumptions = Assumptions()
        with assumptions.recording() if symbols_in(key) else nullcontext():
            _recorded[key] = _record(op, args), assumptions
    found, assumptions = _recorded[key]
    if found is not None and assumptions.guards:
        if not found.required and (not is_symbolic_trace() or any(g.relation == "eq" for g in assumptions.guards)):
            return None  # the kernel takes any size
        assume(assumptions.guards)
    return found


def _record(op: OpOverload, args: dict[str, Any]) -> Decomposition | None:
    function, required = internals.decomposition_of(op), internals.is_composite(op)
    # A random op's decomposition draws other numbers than its kernel.
    if function is None or (schema_of(op).is_random and not required):
        return None
    recorder = Functionalizer()
    recorder.readings = None
    args = substitute(substitute(args, Symbolic, to_torch), Value, lambda value: recorder.input(value.meta))
    positional, keywords = unnamed(op, args)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), internals.traceable(), recorder.recording():
            results = flat(function(*positional, **keywords))
    except Exception:  # the tables cover some dtypes and options only, and refuse the rest in many ways
        return None
    wanted = args.get("output_mask") or [True] * len(results)
    outputs = [
        recorder.read(x) for x, kept in zip(results, wanted, strict=False) if kept and isinstance(x, torch.Tensor)
    ]
    return Decomposition(recorder.inputs, needed(outputs), outputs, required)
