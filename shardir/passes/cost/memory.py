"""One rank's memory over the step."""

from collections.abc import Sequence
from itertools import chain
from operator import add
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, OpResult, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.convention import ADAM_MOMENTS, convention_of
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.mesh import Coords
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.dist.types import ITEM_SIZES
from shardir.dialects.module import return_of, states_of
from shardir.dialects.optim import FusedUpdateOp
from shardir.passes.cost import footprints
from shardir.passes.cost.heap import (
    ACTIVATIONS,
    BUFFERS,
    GRADIENTS,
    KINDS,
    MASTERS,
    OPTIMIZER,
    PARAMETERS,
    Allocation,
    Heap,
    Storage,
    Usage,
    lasting,
)
from shardir.passes.cost.programs import LocalProgram, largest_bytes
from shardir.passes.fusion.constants import constant_ops
from shardir.passes.sharding.zero import zero_axes, zero_layout

_ROLES = {"parameter": PARAMETERS, "buffer": BUFFERS, "constant": BUFFERS, "captured": BUFFERS, "master": MASTERS}
_SCALARS = 1024
"""Bytes for the numbers that the IR does not show, such as the last step's loss and the kernels' constants."""
_PRODUCTS = ("aten.mm", "aten.bmm")


class _Run(NamedTuple):
    """One run of a function, for callers that give up the same arguments."""

    growth: list[list[Usage]]
    """During each op, since the function began. A call has several figures in a row."""
    arguments: list[Storage]
    results: list[Storage]


class RankMemory:
    def __init__(self, program: LocalProgram, pack_limit: float, outside: int = 0) -> None:
        """`outside` is the bytes of optimizer state that the program does not declare."""
        self.program, self.gradients, self._pack_limit = program, _gradients(program), pack_limit
        self.constants = set(constant_ops(program.module))
        """The ops that the back end runs once, before the first step."""
        self.copied: dict[Operation, int] = {}
        """The bytes that each op copies, to make an operand contiguous or to fill a bucket."""
        self._runs: dict[object, _Run] = {}
        held = self._held()
        held[OPTIMIZER] += outside
        held[GRADIENTS] += _kept_gradients(program)
        run = self._run(program.entry, [lasting(argument) for argument in program.entry.args])
        self.usage = [[tuple(map(add, held, growth)) for growth in samples] for samples in run.growth]
        """During each op of the entry function."""

    @property
    def peak(self) -> Usage:
        return max(chain.from_iterable(self.usage), key=sum)

    def _held(self) -> list[int]:
        held = [0] * len(KINDS)
        for state in states_of(self.program.module).values():
            held[_ROLES.get(state.role, OPTIMIZER)] += state.tensor.bytes
        kept = (value for op in self.constants for value in op.results if not isinstance(op, LoadOp))
        read = {_base(value) for value in kept if any(use.operation not in self.constants for use in value.uses)}
        computed = [value for value in read if not isinstance(value.owner, LoadOp)]
        held[ACTIVATIONS] = _SCALARS + sum(map(largest_bytes, (*self.program.entry.args, *computed)))
        return held

    def _run(self, function: FuncOp, arguments: list[Storage]) -> _Run:
        block = function.body.block
        heap, buckets, growth = Heap(block, self.gradients), dict[Operation, Allocation](), list[list[Usage]]()
        heap.bind(block.args, arguments)
        for op in block.ops:
            if isinstance(op, CallOp):
                growth.append(self._call(heap, op))
            else:
                heap.bind(op.results, self._results(heap, op, buckets))
                growth.append([tuple(heap.live)])
            self.copied[op] = heap.copied
            heap.advance()
        return _Run(growth, arguments, [heap[value] for value in return_of(function).operands])

    def _results(self, heap: Heap, op: Operation, buckets: dict[Operation, Allocation]) -> Sequence[Storage]:
        if op in self.constants or isinstance(op, LoadOp):
            return [lasting(result) for result in op.results]
        if isinstance(op, AtenOp):
            return _in_bucket(heap, op, buckets) or footprints.of_aten(heap, op)
        if isinstance(op, FusedUpdateOp):
            return footprints.of_update(heap, op)
        if isinstance(op, ops.CommunicationOp):
            return footprints.of_communication(heap, op, buckets.get(op), self._pack_limit)
        if isinstance(op, ops.CollectiveOp):
            return footprints.of_local_collective(heap, op)
        if isinstance(op, ExchangeOp):
            return footprints.of_exchange(heap, op)
        return [heap.new(result) for result in op.results]

    def _call(self, heap: Heap, op: CallOp) -> list[Usage]:
        """The callee frees, and may overwrite, the operands that the caller has no more use for."""
        outer, callee = [heap[operand] for operand in op.operands], self.program.callee(op)
        numbers = {allocation: index for index, (allocation, _, _) in enumerate(outer)}
        given = {a: (a.bytes, a.kind) if a.last_use == heap.position else () for a in numbers}
        key = callee, *((numbers[a], given[a], strides, dense) for a, strides, dense in outer)
        if key not in self._runs:
            inner = {allocation: Allocation(*gift) for allocation, gift in given.items()}
            run = self._run(callee, [storage._replace(allocation=inner[storage.allocation]) for storage in outer])
            self._runs[key] = run._replace(growth=[_outline(run.growth)])
        (growth,), arguments, results = self._runs[key]
        samples = [tuple(map(add, heap.live, usage)) for usage in growth]
        same = {inner.allocation: storage.allocation for inner, storage in zip(arguments, outer, strict=True)}
        for allocation, _, _ in results:
            if allocation not in same:
                same[allocation] = heap.allocate(allocation.bytes, allocation.kind)
        heap.bind(op.results, [storage._replace(allocation=same[storage.allocation]) for storage in results])
        return samples


def moments_outside(module: ModuleOp, coords: Coords) -> int:
    """The bytes that a rank holds for an optimizer outside the program, which has at least Adam's two moments."""
    states = states_of(module)
    moments = ADAM_MOMENTS + convention_of(module).more_moments
    total = 0
    for _, dtype, layout in (states[name].tensor for name in convention_of(module).gradients):
        if layout and layout.holds(coords):
            total += moments * max(ITEM_SIZES[dtype], 4) * zero_layout(layout, zero_axes(module)).largest_shard
    return total


def _kept_gradients(program: LocalProgram) -> int:
    """The bytes of an earlier run's gradients, if the caller adds this run's to them."""
    convention = convention_of(program.module)
    results = return_of(program.entry).operands
    positions = convention.gradient_positions(len(results)) if convention.keeps_gradients else ()
    return sum(largest_bytes(results[index]) for index in positions)


def _in_bucket(heap: Heap, op: AtenOp, buckets: dict[Operation, Allocation]) -> list[Storage] | None:
    """A product whose only user is a bucket's all-reduce writes into that bucket, which exists from then on."""
    user = op.results[0].get_user_of_unique_use() if op.name in _PRODUCTS else None
    if not isinstance(user, ops.AllReduceOp) or len(user.operands) == 1:
        return None
    if user not in buckets:
        buckets[user] = heap.allocate(sum(map(largest_bytes, user.operands)), heap.kind_of(op.results[0]))
    return [lasting(op.results[0])._replace(allocation=buckets[user], dense=False)]


def _outline(samples: list[list[Usage]]) -> list[Usage]:
    """The fullest figure of each of a few stretches."""
    flat = list(chain.from_iterable(samples))
    length = -(-len(flat) // 16)
    return [max(flat[start : start + length], key=sum) for start in range(0, len(flat), length)]


def _base(value: SSAValue) -> SSAValue:
    while isinstance(op := value.owner, AtenOp) and op.definition.view:
        value = op.operands[0]
    return value


def _gradients(program: LocalProgram) -> set[SSAValue]:
    """The optimizer's gradients, and the values that they are views, sums, casts or reshards of."""
    updates = (op for op in program.entry.body.block.ops if isinstance(op, FusedUpdateOp))
    found, pending = set[SSAValue](), [row[1] for op in updates for row in op.rows]
    results = return_of(program.entry).operands
    pending += [results[index] for index in convention_of(program.module).gradient_positions(len(results))]
    calls: dict[object, list[CallOp]] = {}
    for call in (op for op in program.module.walk() if isinstance(op, CallOp)):
        calls.setdefault(program.callee(call).body.block, []).append(call)
    while pending:
        if (value := pending.pop()) in found:
            continue
        found.add(value)
        op = value.owner
        if not isinstance(value, OpResult):
            pending += [call.operands[value.index] for call in calls.get(op, ())]  # pyright: ignore
        elif isinstance(op, CallOp):
            pending.append(return_of(program.callee(op)).operands[value.index])
        elif isinstance(op, ops.CollectiveOp):
            pending += op.operands[value.index : value.index + 1]
        elif isinstance(op, AtenOp) and (op.definition.view or op.name in ("aten.to", "aten.add", "aten.addmm")):
            pending += op.operands[:1] if op.name == "aten.addmm" else op.operands
    return found
