"""A rank's memory over the step, by liveness: a buffer lives until the last use of any view of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from operator import add

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, OpResult, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.dist.reshard import ReshardOp
from shardir.dialects.dist.schedule import ScheduleOp
from shardir.dialects.dist.state import LoadOp, StoreOp
from shardir.dialects.dist.types import is_tensor, layout_of, tensor_of
from shardir.dialects.module import return_of, states_of
from shardir.dialects.optim import UpdateOp
from shardir.passes.cost.trace import Event, UnrolledStep

KINDS = ("parameters", "buffers", "masters", "optimizer", "gradients", "activations", "gathered")
Usage = tuple[int, ...]
"""Bytes, for each of `KINDS`."""

_PARAMETERS, _BUFFERS, _MASTERS, _OPTIMIZER, _GRADIENTS, _ACTIVATIONS, _GATHERED = range(len(KINDS))
_ROLES = {"parameter": _PARAMETERS, "buffer": _BUFFERS, "constant": _BUFFERS, "master": _MASTERS}
_ROLES["captured"] = _BUFFERS


@dataclass(eq=False)
class _Buffer:
    bytes: int = 0
    """None are counted for memory that outlives the function: state, and what its caller still needs."""
    kind: int = _ACTIVATIONS
    last_use: int = -1


def usage_over_step(module: ModuleOp, trace: UnrolledStep, coords: Coords) -> list[list[Usage]]:
    """The memory in use during each event of the entry function: one figure, or for a call several in a row."""
    held = [0] * len(KINDS)
    for state in states_of(module).values():
        if layout_of(state.type).holds(coords):
            held[_ROLES.get(state.role, _OPTIMIZER)] += state.tensor.bytes
    held[_ACTIVATIONS] = sum(_size(argument, coords) for argument in trace.entry.args)
    walk = _Walk(trace, coords, _gradients(trace), held)
    walk.run(trace.entry, [_Buffer() for _ in trace.entry.args])
    return walk.samples


class _Walk:
    """One run of one function."""

    def __init__(self, trace: UnrolledStep, coords: Coords, gradients: set[SSAValue], live: Sequence[int]) -> None:
        self.trace, self.coords, self.gradients, self.live = trace, coords, gradients, list(live)
        self.samples: list[list[Usage]] = []
        self.buffers: dict[Hashable, _Buffer] = {}
        self.last_uses: dict[Hashable, int] = {}
        self.expiring = defaultdict[int, list[_Buffer]](list)
        self.callees: dict[object, tuple[list[Usage], list[_Buffer], list[_Buffer]]] = {}
        self.position = 0

    def run(self, function: FuncOp, arguments: Sequence[_Buffer], dropped: Sequence[bool] = ()) -> list[_Buffer]:
        """Gives the results' buffers. The caller has no use for those that are `dropped`."""
        *events, end = self.trace.events(function)
        kept = {key for key, drop in zip_longest(end.inputs, dropped) if not drop}
        self.last_uses = {key: i for i, event in enumerate(events) for key in event.inputs}
        self.last_uses |= dict.fromkeys(kept, len(events))
        self._bind(function.args, arguments)
        for self.position, event in enumerate(events):
            self._bind(event.outputs, self._results(event))
            if len(self.samples) == self.position:
                self.samples.append([tuple(self.live)])
            for buffer in self.expiring.pop(self.position, ()):
                if buffer.last_use == self.position:
                    self.live[buffer.kind] -= buffer.bytes
        self.samples.append([tuple(self.live)])
        return [self.buffers[key] if key in kept else _Buffer() for key in end.inputs]

    def _bind(self, keys: Sequence[Hashable], buffers: Sequence[_Buffer]) -> None:
        for key, buffer in zip(keys, buffers, strict=True):
            self.buffers[key] = buffer
            self._keep(buffer, self.last_uses.get(key, self.position))

    def _keep(self, buffer: _Buffer, until: int) -> None:
        if until > buffer.last_use:
            buffer.last_use = until
            self.expiring[until].append(buffer)

    def _results(self, event: Event) -> Sequence[_Buffer]:
        op, inputs = event.op, [self.buffers[key] for key in event.inputs]
        if isinstance(op, AtenOp):
            if op.definition.view:
                return inputs[:1] * len(op.results)
            return self._reused(op, inputs) if _is_elementwise(op) else [self._new(result) for result in op.results]
        if isinstance(op, LoadOp | UpdateOp | ops.SendOp):
            return [_Buffer() for _ in op.results]
        if isinstance(op, ops.WaitOp | ops.SliceOp | ScheduleOp):
            return inputs[: len(op.results)]
        if isinstance(op, CallOp):
            return self._call(op, event, inputs)
        if isinstance(op, ExchangeOp):
            return self._exchange(op, event)
        if isinstance(op, ops.CommunicationOp):
            return self._collective(op, event, inputs)
        return self._reused(op, inputs)

    def _reused(self, op: Operation, inputs: Sequence[_Buffer]) -> list[_Buffer]:
        """A lone result takes the place of an operand of its size that nothing reads afterwards."""
        if len(op.results) == 1 and (size := _size(op.results[0], self.coords)):
            for buffer in inputs:
                if buffer.bytes == size and buffer.last_use == self.position:
                    return [buffer]
        return [self._new(result) for result in op.results]

    def _collective(self, op: ops.CommunicationOp, event: Event, inputs: Sequence[_Buffer]) -> list[_Buffer]:
        if isinstance(op, ops.AllReduceOp) and len(inputs) == 1:
            return self._reused(op, inputs)
        done = max(self.last_uses.get(key, 0) for key in event.outputs) if op.is_async else self.position
        if len(inputs) == 1:
            self._keep(inputs[0], done)
        if isinstance(op, ops.ReduceScatterOp | ops.AllToAllOp):  # the parts are packed in the order of the ranks
            packed = sum(_size(operand, self.coords) for operand in op.operands)
            self._keep(self._allocate(_Buffer(packed, self._kind(op.results[0]))), done)
        bucket = _Buffer(sum(_size(result, self.coords) for result in op.results), self._kind(op.results[0]))
        return [_Buffer() if len(inputs) == 1 and _is_stored(op.results[0]) else self._allocate(bucket)] * len(
            op.results
        )

    def _exchange(self, op: ExchangeOp, event: Event) -> list[_Buffer]:
        """What it sends is packed into a buffer of its own."""
        done = max(self.last_uses.get(key, 0) for key in event.outputs) if op.is_async else self.position
        if op.axes:
            self._keep(self._allocate(_Buffer(_size(op.operands[0], self.coords))), done)
        return [self._new(result) for result in op.results]

    def _call(self, op: CallOp, event: Event, inputs: Sequence[_Buffer]) -> list[_Buffer]:
        if not any(_size(value, self.coords) for value in (*op.operands, *op.results)):
            return [_Buffer() for _ in op.results]
        given = tuple((b.bytes, b.kind) if b.last_use == self.position else None for b in inputs)
        dropped = tuple(key not in self.last_uses for key in event.outputs)
        if (op, given, dropped) not in self.callees:
            copies = {b: _Buffer(*gift) if gift else _Buffer() for b, gift in zip(inputs, given, strict=True)}
            inner = _Walk(self.trace, self.coords, self.gradients, [0] * len(KINDS))
            results = inner.run(self.trace.callee(op), arguments := [copies[b] for b in inputs], dropped)
            self.callees[op, given, dropped] = _outline(inner.samples), arguments, results
        growth, arguments, results = self.callees[op, given, dropped]
        self.samples.append([tuple(map(add, self.live, usage)) for usage in growth])
        outer = dict(zip(arguments, inputs, strict=True))
        outer |= {b: self._allocate(replace(b, last_use=-1)) for b in dict.fromkeys(results) if b not in outer}
        return [outer[buffer] for buffer in results]

    def _new(self, value: SSAValue) -> _Buffer:
        is_written_in_place = isinstance(value.owner, Operation) and value.owner.name == "aten.to" and _is_stored(value)
        return self._allocate(_Buffer(0 if is_written_in_place else _size(value, self.coords), self._kind(value)))

    def _allocate(self, buffer: _Buffer) -> _Buffer:
        self.live[buffer.kind] += buffer.bytes
        return buffer

    def _kind(self, value: SSAValue) -> int:
        if value in self.gradients:
            return _GRADIENTS
        return _GATHERED if isinstance(value.owner, ops.AllGatherOp) else _ACTIVATIONS


def _outline(samples: list[list[Usage]]) -> list[Usage]:
    """Shortens a list of memory figures, by keeping only the highest in each of a few stretches."""
    flat = list(chain.from_iterable(samples))
    length = -(-len(flat) // 16)
    return [max(flat[start : start + length], key=sum) for start in range(0, len(flat), length)]


def _size(value: SSAValue, coords: Coords) -> int:
    return tensor_of(value).max_bytes if is_tensor(value) and layout_of(value).holds(coords) else 0


def _is_elementwise(op: AtenOp) -> bool:
    return op.definition.rule.__module__.endswith(".pointwise") and op.name != "aten.to"


def _is_stored(value: SSAValue) -> bool:
    users = [use.operation for use in value.uses]
    return any(isinstance(u, StoreOp) or (isinstance(u, ops.WaitOp) and _is_stored(u.results[0])) for u in users)


def _gradients(trace: UnrolledStep) -> set[SSAValue]:
    """The optimizer's gradients, and the values that they are views, sums, casts or reshards of."""
    found, pending = set[SSAValue](), [op.gradient for op in trace.entry.body.block.ops if isinstance(op, UpdateOp)]
    while pending:
        if (value := pending.pop()) in found or not isinstance(value, OpResult):
            continue
        found.add(value)
        op = value.op
        if isinstance(op, ScheduleOp | CallOp):
            end = return_of(op.body if isinstance(op, ScheduleOp) else trace.callee(op))
            pending.append(end.operands[value.index])
        elif isinstance(op, ops.CollectiveOp | ReshardOp):
            pending.append(op.operands[value.index])
        elif isinstance(op, AtenOp) and (op.definition.view or op.name in ("aten.to", "aten.add")):
            pending += op.operands
    return found
