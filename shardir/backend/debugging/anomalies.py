"""Tracing each value that is not finite back to the op that made it so, on one rank.

Such values are no fault in themselves: an attention mask is full of -inf, and the softmax makes it finite again. So
each carries its source along, and a source counts only if it reaches the loss, a gradient, the state or an output.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from shardir.backend.debugging.taint import Finding, Reached, Taint, kind_of, taint_of
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.base import Op
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.collectives import CollectiveOp, CommunicationOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.state import StoreOp
from shardir.dialects.dist.types import is_tensor
from shardir.dialects.module import functions_of, return_of, steps_of
from shardir.dialects.optim import FusedUpdateOp


class WatchOp(Op):
    """Calls `callback` with its operands."""

    name = "backend.watch"
    callback: Callable[..., None]


@lowering(WatchOp)
def _watch(e: Emitter, op: WatchOp) -> Lowered:
    e.call(op.callback, *op.operands)
    return None


class Watcher:
    """Follows the values of one step, between `start` and `stop`."""

    def __init__(self) -> None:
        self.is_on = False
        self._findings: list[Finding] = []
        self._taints: dict[SSAValue, Taint] = {}
        self._time = 0
        self._is_training = False

    def start(self) -> None:
        self.is_on, self._findings, self._taints, self._time = True, [], {}, 0

    def stop(self) -> list[Finding]:
        self.is_on = False
        return self._findings

    def instrument(self, module: ModuleOp, entry: FuncOp) -> None:
        """Adds `WatchOp`s to a rank's program. Graphs that were emitted from it before stay as they are."""
        self._is_training, functions = convention_of(module).training, functions_of(module)
        for op in [op for function in steps_of(module) for op in function.body.block.ops]:
            if isinstance(op, CallOp):
                self._watch_call(op, functions[op.callee.string_value()])
            else:
                self._watch_results(op)
            if isinstance(op, CommunicationOp | ExchangeOp | StoreOp | FusedUpdateOp) or op is return_of(entry):
                _insert_before(op, partial(self._note_operands, op))
        for argument in filter(is_tensor, entry.args):
            _insert_before(entry.body.block.first_op, partial(self._inspect, argument, ()), [argument])

    def _watch_call(self, op: CallOp, callee: FuncOp) -> None:
        _insert_before(op, partial(self._pass_on, op.operands, callee.args))
        _insert_before(op.next_op, partial(self._pass_on, return_of(callee).operands, op.results))

    def _watch_results(self, op: Operation) -> None:
        if isinstance(op, CommunicationOp | ExchangeOp) and op.is_async:  # they cannot be read until their wait
            _insert_before(op.next_op, partial(self._pass_on, op.operands, op.results))
            return
        for result in filter(is_tensor, op.results):
            _insert_before(op.next_op, partial(self._inspect, result, _sources_of(op, result.index)), [result])

    def _inspect(self, value: SSAValue, operands: Sequence[SSAValue], tensor: torch.Tensor) -> None:
        self._time += 1
        self._taints.pop(value, None)  # from an earlier microbatch
        if isinstance(tensor, torch.Tensor) and (kind := kind_of(tensor)):  # a route is none
            inherited = [self._taints[operand] for operand in operands if operand in self._taints]
            self._taints[value] = taint_of(value, kind, inherited, self._time)

    def _pass_on(self, sources: Iterable[SSAValue], targets: Sequence[SSAValue]) -> None:
        for target in targets:
            self._taints.pop(target, None)
        for source, target in zip(sources, targets, strict=False):
            if source in self._taints:
                self._taints[target] = self._taints[source]

    def _note_operands(self, op: Operation) -> None:
        for index, operand in enumerate(op.operands):
            if (taint := self._taints.get(operand)) and (reached := self._what_is_reached(op, index, taint)):
                self._findings.append(taint.finding(reached))

    def _what_is_reached(self, op: Operation, index: int, taint: Taint) -> Reached | None:
        if isinstance(op, CommunicationOp | ExchangeOp):
            return "another rank"
        if isinstance(op, FusedUpdateOp):
            is_gradient = index < op.first_shared and index % (op.results_per_update + 1) == 1
            return "a gradient" if is_gradient else None
        if isinstance(op, ReturnOp) and self._is_training:
            return "the loss" if index == 0 else None
        if taint.may_be_mask:
            return None
        return "the output" if isinstance(op, ReturnOp) else "the state"


def _sources_of(op: Operation, index: int) -> Sequence[SSAValue]:
    """The operands that a result depends on. A bucket's tensors have nothing to do with each other."""
    if isinstance(op, CollectiveOp):
        return op.operands[index : index + 1]
    if isinstance(op, FusedUpdateOp):
        return op.rows[index // op.results_per_update]
    return op.operands


def _insert_before(op: Operation | None, callback: Callable[..., None], operands: Sequence[SSAValue] = ()) -> None:
    assert op is not None and op.parent is not None
    watch = WatchOp.build(operands, [])
    watch.callback = callback
    op.parent.insert_op_before(watch, op)
