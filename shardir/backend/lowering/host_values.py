"""Gets the values of small tensors, such as a padding mask, to the host without waiting for a GPU.

The ops that make such a tensor run a second time, on the CPU, from the inputs as they were before
they were sent to the device. Only what cannot be had that way is read back: an input that was on
the device already, a state, or the result of a collective.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from shardir.backend.lowering.emitter import Buffer, Emitter, Memory
from shardir.backend.lowering.hoisting import KeptOp
from shardir.backend.lowering.schemas import kernel_call_of
from shardir.dialects.aten.op import AtenOp, CallOp
from shardir.dialects.dist.collectives import SliceOp
from shardir.dialects.dist.types import is_float, tensor_of
from shardir.dialects.sizes import estimate
from shardir.interop.transfers import values_on_host

_MAX_ELEMENTS = 1 << 22
"""An op on a larger tensor would keep the host busy for longer than a wait does."""
_CPU = torch.device("cpu")
_MAKING = ("arange", "constant", "full", "to")
_MOVING = ("cat", "constant_pad_nd", "flip", "gather", "index", "index_select", "repeat", "roll")
_COUNTING = ("all", "amax", "amin", "any", "cumsum", "floor_divide", "sum")
_DETERMINED = frozenset(f"aten.{name}" for name in (*_MAKING, *_MOVING, *_COUNTING))
"""The ops, beside views and pointwise ones, that have one right result on integers."""


def on_host(e: Emitter, value: SSAValue) -> fx.Node:
    """Returns a node that gives `value` as a CPU tensor."""
    if value not in e.host_nodes:
        source = value.owner.source if isinstance(value.owner, KeptOp) else value
        if isinstance(value, BlockArgument) and e.requests is not None:
            index = value.index
            e.host_nodes[value] = e.ask_caller(lambda caller, given: on_host(caller, given[index]))
        elif _can_repeat(e, source):
            e.host_nodes[value] = _repeated(e, source)
        else:
            e.host_nodes[value] = _read_back(e, value)
    return e.host_nodes[value]


class _HostEmitter(Emitter):
    """Lowers ops for the CPU, into the graph of another emitter."""

    def __init__(self, outer: Emitter) -> None:
        vars(self).update(vars(outer))
        self.env = replace(outer.env, device=_CPU)
        self.nodes = {}
        self.memory = {}
        self.states = {}
        self._on_behalf_of = outer.op

    def _node(
        self, kind: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> fx.Node:
        node = super()._node(kind, target, args, kwargs)
        node.meta.update(op=self._on_behalf_of, opaque=True)
        return node


def _repeated(e: Emitter, value: SSAValue) -> fx.Node:
    """Emits the op that makes `value` once more, for the CPU."""
    assert isinstance(value, OpResult)
    host = _HostEmitter(e)
    for operand in value.op.operands:
        host.memory[operand] = Memory((Buffer(owned=False),))
        host.nodes[operand] = on_host(e, operand)
    host.emit(value.op)
    return host[value]


def _can_repeat(e: Emitter, value: SSAValue) -> bool:
    """Whether the op of `value` is cheap on the CPU, and gives exactly the device's result."""
    if not isinstance(value, OpResult) or not _is_determined(value.op):
        return False
    values = [*value.op.operands, *value.op.results]
    if any(math.prod(estimate(tensor_of(each).shape)) > _MAX_ELEMENTS for each in values):
        return False
    if not all(_is_exact(each) for each in values):
        return False
    # The operands of a hoisted op are on the device no more, so they cannot be read back.
    is_hoisted = value.op.parent is not e.block
    return not is_hoisted or all(_can_repeat(e, operand) for operand in value.op.operands)


def _is_determined(op: Operation) -> bool:
    """Whether an op has one right result on integers. A sort with ties, for one, has several."""
    if not isinstance(op, AtenOp) or op.is_random:
        return isinstance(op, SliceOp)
    name = op.arg("target").rpartition(".")[0] if isinstance(op, CallOp) else op.name
    if op.definition.view or name in _DETERMINED:
        return True
    return (
        name.startswith("aten.") and torch.Tag.pointwise in kernel_call_of(op, _CPU).overload.tags
    )


def _is_exact(value: SSAValue) -> bool:
    """Whether a value is the same on every device.

    Devices round floats differently, so a float is so only if it is an input, or a view of one.
    """
    if not is_float(tensor_of(value).dtype) or not isinstance(value, OpResult):
        return True
    op = value.op
    is_view = isinstance(op, SliceOp) or (isinstance(op, AtenOp) and op.definition.view)
    return is_view and all(map(_is_exact, op.operands))


def _read_back(e: Emitter, value: SSAValue) -> fx.Node:
    """Copies a value to the host right after it is made, since a later op may reuse its memory."""
    made = e[value]
    after = made.next
    while after.op == "placeholder" or _is_of_same_op(after, made):
        after = after.next
    with e.graph.inserting_before(after):
        return e.opaque(values_on_host, made)


def _is_of_same_op(node: fx.Node, other: fx.Node) -> bool:
    is_past_end = node.op == "root"  # fx keeps its nodes in a ring around this one
    return not is_past_end and node.meta.get("op") is other.meta.get("op")
