"""Reading and writing state. A step changes each state's tensor in place, once nothing reads the old value."""

import math
from functools import partial

import torch
from torch import fx
from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import SSAValue

from shardir.backend.env import Env
from shardir.backend.lowering.emitter import Buffer, Emitter, Lowered, Memory, lowering
from shardir.dialects.annotations import LAYOUTS
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import GivenOp, LoadOp, PersistOp, StoreOp
from shardir.dialects.dist.types import Tensor, layout_of, tensor_of
from shardir.errors import ShardirError
from shardir.interop.dtypes import DTYPES


def declare_states(e: Emitter) -> list[str]:
    """Makes a placeholder for each state that the function names, and returns the names in that order."""
    for op in e.block.ops:
        if isinstance(op, LoadOp | StoreOp) and op.symbol not in e.states:
            e.states[op.symbol] = e.graph.placeholder(f"state{len(e.states)}"), Buffer(owned=False)
        if isinstance(op, LoadOp):  # a load reads the old value wherever it stands, so it counts from the start
            node, buffer = e.states[op.symbol]
            e.memory[op.results[0]] = Memory((buffer,))
            e.bind(op.results[0], node)
    return list(e.states)


@lowering(LoadOp)
def _load(e: Emitter, op: LoadOp) -> Lowered:
    return e[op.results[0]]


@lowering(StoreOp)
def _store(e: Emitter, op: StoreOp) -> Lowered:
    (value,), (state, buffer) = op.operands, e.states[op.symbol]
    e.late_stores.pop(op.symbol, None)
    if e[value] is state or e.written.get(value) == op.symbol:
        return None
    aliased = not all(other.owned for other in e.memory[value].buffers)
    if e.is_dead(buffer):
        e.note_write()
        e.method("copy_", state, value)
    else:
        e.late_stores[op.symbol] = e.method("clone", e[value]) if aliased else _kept(e, value)
    return None


def _kept(e: Emitter, value: SSAValue) -> fx.Node:
    for buffer in e.memory[value].buffers:
        buffer.last_use = math.inf
    return e[value]


def finish_stores(e: Emitter) -> None:
    """Writes the states whose old value was still needed at their store."""
    for name, value in e.late_stores.items():
        e.note_write()
        e.method("copy_", e.states[name][0], value)


@lowering(GivenOp)
def _given(e: Emitter, op: GivenOp) -> Lowered:
    layouts = op.attributes[LAYOUTS.name]
    assert isinstance(layouts, ArrayAttr)
    return e.call(partial(_read, e.env, op.symbol, layout_of(layouts.data[0]), tensor_of(op.results[0])))


def _read(env: Env, name: str, layout: Layout, type_: Tensor) -> torch.Tensor:
    if env.given is None:
        raise ShardirError(f"the program needs a first value for {name!r}; pass it in state=")
    shard = env.given(name, layout).detach()
    return torch.empty(type_.shape, dtype=DTYPES[type_.dtype], device=env.device).copy_(shard)


@lowering(PersistOp)
def _persist(e: Emitter, op: PersistOp) -> Lowered:
    e.call(partial(_keep, e.env, op.symbol), e.take(op.operands[0]))
    return None


def _keep(env: Env, name: str, tensor: torch.Tensor) -> None:
    is_part = tensor.untyped_storage().nbytes() > tensor.nbytes  # it would keep a whole bucket alive
    env.state[name] = tensor.clone() if is_part else tensor
