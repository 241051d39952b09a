"""torch's own decompositions, recorded once for each signature."""

from dataclasses import dataclass
from typing import Any

import torch

from shardir.frontend.tracing.mutation import Functionalizer
from shardir.frontend.tracing.shapes import frozen
from shardir.frontend.tracing.tape import Call, Value, flat, needed, substitute, unnamed
from shardir.interop.private import tracing as internals
from shardir.interop.private.tracing import OpOverload, schema_of


@dataclass(frozen=True, eq=False)
class Decomposition:
    inputs: list[Value]
    calls: list[Call]
    outputs: list[Value]
    required: bool
    """The op has no kernel of its own, so these calls are what eager PyTorch runs."""


_recorded: dict[object, Decomposition | None] = {}


def decompose(op: OpOverload, args: dict[str, Any]) -> Decomposition | None:
    """`args` has a `Value` for each tensor."""
    if (key := (op, frozen(list(args.values())))) not in _recorded:
        _recorded[key] = _record(op, args)
    return _recorded[key]


def _record(op: OpOverload, args: dict[str, Any]) -> Decomposition | None:
    function, required = internals.decomposition_of(op), internals.is_composite(op)
    # A random op's decomposition draws other numbers than its kernel.
    if function is None or (schema_of(op).is_random and not required):
        return None
    recorder = Functionalizer()
    positional, keywords = unnamed(op, substitute(args, Value, lambda value: recorder.input(value.meta)))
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
