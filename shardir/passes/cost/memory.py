"""Predicts one rank's memory over the step, by replaying its ops on a model of the heap."""

import math
from collections.abc import Sequence
from itertools import chain
from operator import add
from typing import NamedTuple

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue

from shardir.dialects.aten.op import AtenOp
from shardir.dialects.blocks.repetition import state_counts
from shardir.dialects.convention import convention_of
from shardir.dialects.dist import collectives as ops
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.state import LoadOp
from shardir.dialects.module import return_of, states_of
from shardir.dialects.offload import HostCopy, offloaded
from shardir.dialects.optim import FusedUpdateOp
from shardir.passes.cost import footprints
from shardir.passes.cost.gradients import gradient_values
from shardir.passes.cost.heap import (
    ACTIVATIONS,
    BUFFERS,
    GRADIENTS,
    KINDS,
    MASTERS,
    OPTIMIZER,
    PARAMETERS,
    Allocation,
    BufferView,
    Heap,
    Usage,
    lasting,
)
from shardir.passes.cost.outside import OutsideUpdate
from shardir.passes.cost.programs import LocalProgram, largest_bytes
from shardir.passes.fusion.constants import constant_ops

_ROLES = {
    "parameter": PARAMETERS,
    "buffer": BUFFERS,
    "constant": BUFFERS,
    "captured": BUFFERS,
    "master": MASTERS,
}
_SCALARS = 1024
"""Bytes for the numbers that the IR does not show, such as the last loss and kernels' constants."""
_PRODUCTS = ("aten.mm", "aten.bmm")
_SAMPLES_A_CALL = 16


class _Replay(NamedTuple):
    """What one run of a function does to memory. Calls that give up the same arguments share it."""

    growth: list[list[Usage]]
    """For each op, the bytes gained since the function began. A call has several in a row."""
    arguments: list[BufferView]
    results: list[BufferView]


class RankMemory:
    """The memory that one rank holds during each op of a step.

    `pack_limit` is the size up to which a collective packs tensors together.
    """

    def __init__(self, program: LocalProgram, pack_limit: float, outside: OutsideUpdate) -> None:
        self.program = program
        self.gradients = gradient_values(program)
        self._pack_limit = pack_limit
        self.constants = set(constant_ops(program.module))
        """The ops that the back end runs once, before the first step."""
        self.copied: dict[Operation, int] = {}
        """The bytes that each op copies, to make an operand contiguous or to fill a bucket."""
        self._replays: dict[object, _Replay] = {}
        self.on_host = 0
        """The bytes that rest in the host's memory between steps."""
        held = self._held()
        if "optimizer" in offloaded(program.module):
            self.on_host += outside.moments + _kept_gradients(program)
        else:
            held[OPTIMIZER] += outside.moments
            held[GRADIENTS] += _kept_gradients(program)
        replay = self._replay(program.entry, [lasting(argument) for argument in program.entry.args])
        self.usage = [
            [tuple(map(add, held, growth)) for growth in samples] for samples in replay.growth
        ]
        """For each op of the entry function, the bytes in use. A call has several in a row."""
        held[OPTIMIZER] += outside.fetched
        self._in_outside_update: Usage = tuple(held)

    @property
    def peak(self) -> Usage:
        return max(chain(*self.usage, [self._in_outside_update]), key=sum)

    def _held(self) -> list[int]:
        """Returns the bytes that stay throughout the step: state, inputs and computed constants."""
        held = [0] * len(KINDS)
        counts = state_counts(self.program.module)
        for name, state in states_of(self.program.module).items():
            if state.is_on_host:
                self.on_host += state.tensor.bytes * counts[name]
            else:
                held[_ROLES.get(state.role, OPTIMIZER)] += state.tensor.bytes * counts[name]
        constants = (value for op in self.constants for value in op.results)
        read = {
            _base(value)
            for value in constants
            if any(use.operation not in self.constants for use in value.uses)
        }
        computed = [value for value in read if not isinstance(value.owner, LoadOp)]
        held[ACTIVATIONS] = _SCALARS + sum(
            map(largest_bytes, (*self.program.entry.args, *computed))
        )
        return held

    def _replay(self, function: FuncOp, arguments: list[BufferView]) -> _Replay:
        """Runs a function's ops on a heap of its own, whose arguments lie as given."""
        block = function.body.block
        heap = Heap(block, self.gradients)
        buckets = dict[Operation, Allocation]()
        growth = list[list[Usage]]()
        heap.bind(block.args, arguments)
        for op in block.ops:
            if isinstance(op, CallOp):
                growth.append(self._call(heap, op))
            else:
                heap.bind(op.results, self._results(heap, op, buckets))
                growth.append([tuple(heap.live)])
            self.copied[op] = heap.copied
            heap.advance()
        return _Replay(growth, arguments, [heap[value] for value in return_of(function).operands])

    def _results(
        self, heap: Heap, op: Operation, buckets: dict[Operation, Allocation]
    ) -> Sequence[BufferView]:
        """Allocates what an op needs, and returns where its results lie."""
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
        if isinstance(op, HostCopy):
            return footprints.of_host_copy(heap, op)
        if isinstance(op, ExchangeOp):
            return footprints.of_exchange(heap, op)
        return [heap.new(result) for result in op.results]

    def _call(self, heap: Heap, op: CallOp) -> list[Usage]:
        """Applies a call to the caller's heap, and returns the growth at a few moments of it."""
        outer = [heap[operand] for operand in op.operands]
        (growth,), arguments, results = self._callee_replay(heap, op, outer)
        samples = [tuple(map(add, heap.live, usage)) for usage in growth]
        # A result lies either in the buffer of an argument, or in one that is new to the caller.
        pairs = zip(arguments, outer, strict=True)
        in_caller = {inner.allocation: view.allocation for inner, view in pairs}
        for allocation, _, _ in results:
            if allocation not in in_caller:
                in_caller[allocation] = heap.allocate(allocation.bytes, allocation.kind)
        heap.bind(op.results, _moved(results, in_caller))
        return samples

    def _callee_replay(self, heap: Heap, op: CallOp, outer: list[BufferView]) -> _Replay:
        """Replays the callee, unless an earlier call has passed arguments that lie the same way.

        The callee frees, and may overwrite, the operands that the caller has no more use for.
        """
        callee = self.program.callee(op)
        numbers = {view.allocation: index for index, view in enumerate(outer)}
        given_up = {
            allocation: (allocation.bytes, allocation.kind)
            for allocation in numbers
            if allocation.last_use == heap.position
        }
        arguments = (
            (numbers[allocation], given_up.get(allocation), strides, dense)
            for allocation, strides, dense in outer
        )
        key = callee, *arguments
        if key not in self._replays:
            in_callee = {
                allocation: Allocation(*given_up.get(allocation, ())) for allocation in numbers
            }
            replay = self._replay(callee, _moved(outer, in_callee))
            self._replays[key] = replay._replace(growth=[_condensed(replay.growth)])
        return self._replays[key]


def _moved(views: Sequence[BufferView], buffers: dict[Allocation, Allocation]) -> list[BufferView]:
    """Returns the same views, of the buffers that stand for theirs on the other side of a call."""
    return [view._replace(allocation=buffers[view.allocation]) for view in views]


def _kept_gradients(program: LocalProgram) -> int:
    """Returns the bytes of an earlier run's gradients, if the caller adds this run's to them."""
    convention = convention_of(program.module)
    results = return_of(program.entry).operands
    positions = convention.gradient_positions(len(results)) if convention.keeps_gradients else ()
    return sum(largest_bytes(results[index]) for index in positions)


def _in_bucket(
    heap: Heap, op: AtenOp, buckets: dict[Operation, Allocation]
) -> list[BufferView] | None:
    """Places a product's result in the bucket of an all-reduce, if that is its only user.

    The bucket exists from then on. Any other op gives None.
    """
    user = op.results[0].get_user_of_unique_use() if op.name in _PRODUCTS else None
    if not isinstance(user, ops.AllReduceOp) or len(user.operands) == 1:
        return None
    if user not in buckets:
        size = sum(map(largest_bytes, user.operands))
        buckets[user] = heap.allocate(size, heap.kind_of(op.results[0]))
    return [lasting(op.results[0])._replace(allocation=buckets[user], dense=False)]


def _condensed(samples: list[list[Usage]]) -> list[Usage]:
    """Shortens a function's samples to the fullest one of each of a few stretches."""
    flat = list(chain.from_iterable(samples))
    length = math.ceil(len(flat) / _SAMPLES_A_CALL)
    return [max(flat[start : start + length], key=sum) for start in range(0, len(flat), length)]


def _base(value: SSAValue) -> SSAValue:
    """Returns the value that `value` is a view of, or else `value` itself."""
    while isinstance(value.owner, AtenOp) and value.owner.definition.view:
        value = value.owner.operands[0]
    return value
