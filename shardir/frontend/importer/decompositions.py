"""Traces torch's own decomposition of an op into other ops, once for each signature."""

from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch

from shardir.dialects.sizes import Symbolic, symbols_in
from shardir.frontend.tracing.mutation import Functionalizer
from shardir.frontend.tracing.shapes import frozen
from shardir.frontend.tracing.tape import RecordedCall, Value, flat, needed, substitute, unnamed
from shardir.interop.assumptions import Assumptions, assume, is_symbolic_trace
from shardir.interop.private import tracing as internals
from shardir.interop.private.op_schemas import OpOverload, decomposition_of, is_composite, schema_of
from shardir.interop.private.sym_nodes import to_torch


@dataclass(frozen=True, eq=False)
class Decomposition:
    """The calls that compute an op's `outputs` from its tensor `inputs`."""

    inputs: list[Value]
    calls: list[RecordedCall]
    outputs: list[Value]
    required: bool
    """The op has no kernel of its own, so these calls are what eager PyTorch runs."""


_recorded: dict[object, tuple[Decomposition | None, Assumptions]] = {}
"""By op and arguments: the decomposition, and what tracing it assumed about symbolic sizes."""


def decompose(op: OpOverload, args: dict[str, Any]) -> Decomposition | None:
    """Returns torch's decomposition of a call, or None if it has none that can be used.

    `args` has a `Value` in place of each tensor.
    """
    key = op, frozen(list(args.values()))
    if key not in _recorded:
        assumptions = Assumptions()
        with assumptions.recording() if symbols_in(key) else nullcontext():
            _recorded[key] = _record(op, args), assumptions
    found, assumptions = _recorded[key]
    if found is None or not assumptions.guards:
        return found
    # Guards narrow the sizes that the program serves, while the op's own kernel takes any.
    fixes_a_size = any(guard.relation == "eq" for guard in assumptions.guards)
    if not found.required and (fixes_a_size or not is_symbolic_trace()):
        return None
    assume(assumptions.guards)
    return found


def _record(op: OpOverload, args: dict[str, Any]) -> Decomposition | None:
    function = decomposition_of(op)
    required = is_composite(op)
    # A random op's decomposition draws other numbers than its kernel.
    if function is None or (schema_of(op).is_random and not required):
        return None
    recorder = Functionalizer()
    recorder.readings = None
    args = substitute(args, Symbolic, to_torch)
    args = substitute(args, Value, lambda value: recorder.input(value.meta))
    positional, keywords = unnamed(op, args)
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            internals.traceable(),
            recorder.recording(),
        ):
            results = flat(function(*positional, **keywords))
    except Exception:  # torch covers only some dtypes and options, and refuses others in many ways
        return None
    finally:
        recorder.close()
    wanted = args.get("output_mask") or [True] * len(results)
    outputs = [recorder.read(x) for x in compress(results, wanted) if isinstance(x, torch.Tensor)]
    return Decomposition(recorder.inputs, needed(outputs), outputs, required)
