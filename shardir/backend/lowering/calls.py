"""A program that yields runs as a Python generator, whose frame holds what the backward pass needs."""

import math

from xdsl.ir import SSAValue

from shardir.backend.lowering.emitter import Buffer, Emitter, Lowered, lowering
from shardir.backend.lowering.graphs import YIELD
from shardir.backend.lowering.state import finish_stores
from shardir.dialects.calls import SeedOp, YieldOp
from shardir.dialects.dist.types import tensor_of


@lowering(YieldOp)
def _yield(e: Emitter, op: YieldOp) -> Lowered:
    """Yields the outputs, and for each whether the backward pass reads its memory."""
    needed = [value for value in e.nodes if _is_read_after(e, value, op)]
    overwritten = {e.states[name][1] for name in e.late_stores}
    for value in needed:
        if overwritten.intersection(e.memory[value].buffers):
            e.nodes[value] = e.method("clone", e[value])
    finish_stores(e)
    e.late_stores.clear()
    read: set[Buffer] = {buffer for value in needed for buffer in e.memory[value].buffers}
    outputs, are_read = [], []
    for value in op.operands:
        buffers = e.memory[value].buffers
        is_copied = not tensor_of(value).shape or not all(buffer.owned for buffer in buffers)
        outputs.append(e.method("clone", e[value]) if is_copied else e[value])
        are_read.append(not is_copied and not read.isdisjoint(buffers))
        for buffer in () if is_copied else buffers:
            buffer.last_use = math.inf
    e.seeds = e.method(YIELD, e.call(tuple, [outputs, are_read]))
    return None


def _is_read_after(e: Emitter, value: SSAValue, op: YieldOp) -> bool:
    users = (use.operation for use in value.uses if not isinstance(use.operation, SeedOp))
    return any(e.positions.get(user, math.inf) > e.positions[op] for user in users)


@lowering(SeedOp)
def _seed(e: Emitter, op: SeedOp) -> Lowered:
    assert e.seeds is not None
    e.borrow(op.result)
    return e.method("pop", e.seeds, op.arg("index"))
