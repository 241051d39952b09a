"""Lowers `dist.yield` and `dist.seed`, with which a step pauses between forward and backward.

Such a step runs as a Python generator, whose frame holds what the backward pass needs.
"""

import math

from xdsl.ir import SSAValue

from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.backend.lowering.graphs import YIELD
from shardir.backend.lowering.state import finish_stores
from shardir.dialects.calls import SeedOp, YieldOp
from shardir.dialects.dist.types import tensor_of


@lowering(YieldOp)
def _yield(e: Emitter, op: YieldOp) -> Lowered:
    """Yields the outputs, and for each whether the backward pass reads its memory."""
    saved = [value for value in e.nodes if _is_read_after(e, value, op)]
    _store_before_pausing(e, saved)
    saved_buffers = {buffer for value in saved for buffer in e.memory[value].buffers}
    outputs = []
    are_read = []
    for value in op.operands:
        is_scalar = not tensor_of(value).shape
        if is_scalar or not e.is_temporary(value):
            outputs.append(e.method("clone", e[value]))
            are_read.append(False)
        else:
            e.keep(value)  # it is the caller's now
            outputs.append(e[value])
            are_read.append(not saved_buffers.isdisjoint(e.memory[value].buffers))
    e.seeds = e.method(YIELD, e.call(tuple, [outputs, are_read]))
    return None


def _store_before_pausing(e: Emitter, saved: list[SSAValue]) -> None:
    """Writes the forward pass's states, after copying the old values that the backward reads."""
    overwritten = {e.states[name][1] for name in e.late_stores}
    for value in saved:
        if overwritten.intersection(e.memory[value].buffers):
            e.nodes[value] = e.method("clone", e[value])
    finish_stores(e)
    e.late_stores.clear()


def _is_read_after(e: Emitter, value: SSAValue, op: YieldOp) -> bool:
    """Whether the backward pass reads `value`. A seed takes only its operand's type."""
    users = (use.operation for use in value.uses if not isinstance(use.operation, SeedOp))
    return any(e.positions.get(user, math.inf) > e.positions[op] for user in users)


@lowering(SeedOp)
def _seed(e: Emitter, op: SeedOp) -> Lowered:
    """Takes the gradient of an output from what the caller resumed the step with."""
    assert e.seeds is not None
    e.borrow(op.result)
    return e.method("pop", e.seeds, op.arg("index"))
