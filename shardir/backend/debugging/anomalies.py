"""Traces each value that is not finite back to the op that made it so, on one rank.

Such values are no fault in themselves: an attention mask is full of -inf, and the softmax makes it
finite again. So each carries its cause along (see `taint.py`), and a cause counts only if it
reaches the loss, a gradient, the state or an output.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue

from shardir.backend.debugging.taint import Finding, Reached, Taint, severity_of, taint_of
from shardir.backend.lowering.emitter import Emitter, Lowered, lowering
from shardir.dialects.base import Op
from shardir.dialects.convention import convention_of
from shardir.dialects.dist.collectives import CollectiveOp, CommunicationOp
from shardir.dialects.dist.exchange import ExchangeOp
from shardir.dialects.dist.state import StoreOp
from shardir.dialects.dist.types import is_tensor
from shardir.dialects.module import functions_of, return_of, steps_of
from shardir.dialects.offload import HostCopy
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
    """Inspects every value of the steps that run between `start` and `stop`."""

    def __init__(self) -> None:
        self.is_on = False
        self._findings: list[Finding] = []
        self._taints: dict[SSAValue, Taint] = {}
        self._time = 0
        """Counts the values that have been inspected, to tell which cause came first."""
        self._is_training = False

    def start(self) -> None:
        self.is_on = True
        self._findings = []
        self._taints = {}
        self._time = 0

    def stop(self) -> list[Finding]:
        """Returns what the values that were not finite have reached since `start`."""
        self.is_on = False
        return self._findings

    def instrument(self, module: ModuleOp, entry: FuncOp) -> None:
        """Adds `WatchOp`s to a rank's program. Graphs that were emitted before stay as they are."""
        self._is_training = convention_of(module).training
        functions = functions_of(module)
        for op in [op for function in steps_of(module) for op in function.body.block.ops]:
            if isinstance(op, CallOp):
                self._watch_call(op, functions[op.callee.string_value()])
            else:
                self._watch_results(op)
            is_sink = isinstance(op, CommunicationOp | ExchangeOp | StoreOp | FusedUpdateOp)
            if is_sink or op is return_of(entry):
                _insert_before(op, partial(self._note_operands, op))
        for argument in filter(is_tensor, entry.args):
            inspect = partial(self._inspect, argument, ())
            _insert_before(entry.body.block.first_op, inspect, [argument])

    def _watch_call(self, op: CallOp, callee: FuncOp) -> None:
        _insert_before(op, partial(self._pass_on, op.operands, callee.args))
        _insert_before(op.next_op, partial(self._pass_on, return_of(callee).operands, op.results))

    def _watch_results(self, op: Operation) -> None:
        if isinstance(op, CommunicationOp | ExchangeOp | HostCopy) and op.is_async:
            # Its results cannot be read until their wait, so they inherit the operands' taints.
            _insert_before(op.next_op, partial(self._pass_on, op.operands, op.results))
            return
        for result in filter(is_tensor, op.results):
            inspect = partial(self._inspect, result, _operands_behind(op, result.index))
            _insert_before(op.next_op, inspect, [result])

    def _inspect(self, value: SSAValue, operands: Sequence[SSAValue], tensor: torch.Tensor) -> None:
        """Taints `value`, which was made from `operands`, if its tensor is not finite."""
        self._time += 1
        self._taints.pop(value, None)  # from an earlier microbatch
        if not isinstance(tensor, torch.Tensor):  # a route has a tensor's type, but is none
            return
        if severity := severity_of(tensor):
            inherited = [self._taints[operand] for operand in operands if operand in self._taints]
            self._taints[value] = taint_of(value, severity, inherited, self._time)

    def _pass_on(self, sources: Iterable[SSAValue], targets: Sequence[SSAValue]) -> None:
        """Gives each target the taint of its source, as from a call's operand to an argument."""
        for target in targets:
            self._taints.pop(target, None)
        for source, target in zip(sources, targets, strict=False):
            if source in self._taints:
                self._taints[target] = self._taints[source]

    def _note_operands(self, op: Operation) -> None:
        """Makes a finding of each tainted operand that does harm in `op`."""
        for index, operand in enumerate(op.operands):
            taint = self._taints.get(operand)
            if taint and (reached := self._what_is_reached(op, index, taint)):
                self._findings.append(taint.finding(reached))

    def _what_is_reached(self, op: Operation, index: int, taint: Taint) -> Reached | None:
        if isinstance(op, CommunicationOp | ExchangeOp):
            return "another rank"
        if isinstance(op, FusedUpdateOp):
            # Each row of operands has a parameter, then its gradient, then its slots.
            is_gradient = index < op.first_shared and index % (op.results_per_update + 1) == 1
            return "a gradient" if is_gradient else None
        if isinstance(op, ReturnOp) and self._is_training:
            return "the loss" if index == 0 else None
        if taint.may_be_mask:
            return None
        return "the output" if isinstance(op, ReturnOp) else "the state"


def _operands_behind(op: Operation, index: int) -> Sequence[SSAValue]:
    """Returns the operands that a result depends on. The tensors of a bucket are independent."""
    if isinstance(op, CollectiveOp):
        return op.operands[index : index + 1]
    if isinstance(op, FusedUpdateOp):
        return op.rows[index // op.results_per_update]
    return op.operands


def _insert_before(
    op: Operation | None, callback: Callable[..., None], operands: Sequence[SSAValue] = ()
) -> None:
    """Has `callback` called with the tensors of `operands`, right before `op` runs."""
    assert op is not None and op.parent is not None
    watch = WatchOp.build(operands, [])
    watch.callback = callback
    op.parent.insert_op_before(watch, op)
