"""Lowers the ops that read and write state.

A step changes each state's tensor in place, once nothing reads the old value any more.
"""

from functools import partial

import torch
from torch import fx
from xdsl.dialects.builtin import ArrayAttr

from shardir.backend.env import Env
from shardir.backend.lowering.emitter import Buffer, Emitter, Lowered, Memory, lowering
from shardir.dialects.annotations import LAYOUTS
from shardir.dialects.blocks.calls import block_functions, state_ops
from shardir.dialects.dist.layout import Layout
from shardir.dialects.dist.state import GivenOp, LoadOp, PersistOp, StoreOp
from shardir.dialects.dist.types import Tensor, layout_of, tensor_of
from shardir.interop.dtypes import DTYPES
from shardir.interop.host_tensor import to_host
from shardir.support.errors import ShardirError


def declare_states(e: Emitter) -> list[str]:
    """Makes a placeholder for each state that the function uses, and returns their names."""
    for op, name in state_ops(e.block, block_functions(e.module)):
        if isinstance(op, LoadOp | StoreOp) and name not in e.states:
            e.states[name] = e.graph.placeholder(f"state{len(e.states)}"), Buffer(owned=False)
    for op in e.block.ops:
        # A load reads the old value wherever it stands, so it counts from the start.
        if isinstance(op, LoadOp):
            node, buffer = e.states[op.symbol]
            e.memory[op.results[0]] = Memory((buffer,))
            e.bind(op.results[0], node)
    return list(e.states)


@lowering(LoadOp)
def _load(e: Emitter, op: LoadOp) -> Lowered:
    return e[op.results[0]]


@lowering(StoreOp)
def _store(e: Emitter, op: StoreOp) -> Lowered:
    """Copies a value into a state now, or if the old value is still to be read, at the end."""
    (value,) = op.operands
    state, buffer = e.states[op.symbol]
    e.late_stores.pop(op.symbol, None)
    is_there_already = e[value] is state or e.written.get(value) == op.symbol
    if is_there_already:
        return None
    if e.is_dead(buffer):
        e.note_write()
        e.method("copy_", state, value)
    elif e.is_temporary(value):
        e.keep(value)
        e.late_stores[op.symbol] = e[value]
    else:  # it may live in another state, which may be written before the end
        e.late_stores[op.symbol] = e.method("clone", e[value])
    return None


def lend_state(e: Emitter, name: str) -> fx.Node:
    """Returns the tensor in which a callee updates a state: a copy, if the old value is still read."""
    state, buffer = e.states[name]
    if e.is_dead(buffer):
        return state
    e.late_stores[name] = e.method("clone", state)
    return e.late_stores[name]


def finish_stores(e: Emitter) -> None:
    """Writes the states whose old value was still needed at their store."""
    for name, value in e.late_stores.items():
        e.note_write()
        e.method("copy_", e.states[name][0], value)


@lowering(GivenOp)
def _given(e: Emitter, op: GivenOp) -> Lowered:
    layouts = op.attributes[LAYOUTS.name]
    assert isinstance(layouts, ArrayAttr)
    layout = layout_of(layouts.data[0])
    return e.call(partial(_read_given, e.env, op.symbol, layout, tensor_of(op.results[0])))


def _read_given(env: Env, name: str, layout: Layout, type_: Tensor) -> torch.Tensor:
    """Returns a copy, on the rank's device, of its shard of a value that the caller supplies."""
    if env.given is None:
        raise ShardirError(f"the program needs a first value for {name!r}; pass it in state=")
    shard = env.given(name, layout).detach()
    return torch.empty(type_.shape, dtype=DTYPES[type_.dtype], device=env.device).copy_(shard)


@lowering(PersistOp)
def _persist(e: Emitter, op: PersistOp) -> Lowered:
    if e.declarations[op.symbol].is_on_host:
        e.call(partial(_set_host_state, e.env, op.symbol), e.method("contiguous", e[op.value]))
    else:
        e.call(partial(_set_state, e.env, op.symbol), e.take(op.value))
    return None


def _set_host_state(env: Env, name: str, tensor: torch.Tensor) -> None:
    env.state[name] = to_host(tensor)


def _set_state(env: Env, name: str, tensor: torch.Tensor) -> None:
    is_part = (
        tensor.untyped_storage().nbytes() > tensor.nbytes
    )  # it would keep a whole bucket alive
    env.state[name] = tensor.clone() if is_part else tensor
