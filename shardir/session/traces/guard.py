"""The conditions under which one trace stands for the model's Python."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from shardir.frontend.guards.effects import Effects
from shardir.frontend.guards.gaps import Gap
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.snapshot import Snapshot
from shardir.frontend.traced_step import TracedStep
from shardir.frontend.tracing.calls import TracedCall
from shardir.session.traces.input_guard import InputGuard
from shardir.support.errors import ShardirError

_orders: WeakKeyDictionary[torch.nn.Module, dict[str, list[str]]] = WeakKeyDictionary()
"""For each model and each meaning of its traces, the orders of ops in which that has come."""


@dataclass(eq=False)
class TraceGuard:
    """All that is kept of a trace: when it holds, which program it has, and its side effects.

    Objects go by their position in a snapshot, so a guard still holds when equal ones replace them.
    """

    digest: str
    """The name of the trace's program, which is the same on every rank."""
    settings: object
    """What the trace depends on outside the model, such as the optimizer's groups."""
    inputs: InputGuard
    scope: Scope
    """How much of the Python state the trace could read."""
    key: tuple[Any, ...]
    """That state as it was, without the numbers that have symbols."""
    captured: list[int]
    """The tensors from outside the model that the program takes."""
    values: list[tuple[int, torch.Tensor]]
    """The tensors whose values Python has read, each with a copy."""
    effects: Effects
    call: TracedCall | None
    gap: Gap | None
    """Why it never holds again, if so."""
    forward: str | None
    """With a gap, a digest of the outputs alone."""

    @staticmethod
    def of(traced: TracedStep, settings: object) -> TraceGuard:
        around = traced.trace.surroundings
        inputs = InputGuard(traced)
        index = around.snapshot.walk.index
        captured = [index[id(tensor)] for tensor in traced.captured.values()]
        read = [tensor for tensor, value in traced.trace.outside if value.was_read]
        values = [(index[id(tensor)], tensor.detach().clone()) for tensor in read]
        key = around.snapshot.key_without(inputs.positions)
        return TraceGuard(
            digest=_program_name(traced),
            settings=settings,
            inputs=inputs,
            scope=around.scope,
            key=key,
            captured=captured,
            values=values,
            effects=around.effects,
            call=traced.trace.call,
            gap=around.gap,
            forward=around.gap and traced.forward_digest,
        )

    def require_same_forward(self, again: TraceGuard) -> None:
        """Raises unless a trace for another backward pass of this call has its forward pass."""
        if self.gap and again.forward != self.forward:
            raise ShardirError(
                f"this backward pass must repeat its forward pass, which {self.gap.deed} and now "
                "gets another value; change it after backward(), or get it in the loop and pass it "
                "as an argument",
                self.gap.where,
            )

    def require_same_backward(self, then: Snapshot) -> None:
        """Raises if Python state that the backward pass reads has changed since `then`."""
        changed = (each for each in then.changed_for_backward() if each not in self.effects.places)
        if place := next(changed, None):
            raise ShardirError(
                f"{place} has changed since the forward pass, and a hook or an autograd function "
                "reads it in the backward pass, which was compiled with the call; set it before "
                "the call"
            )

    def difference(self, now: Snapshot, symbols: dict[str, Any]) -> str | None:
        """Returns what has changed in the Python state since the trace, or None if it holds.

        It adds the symbolic numbers of that state to the batch's `symbols`.
        """
        key = now.key_without(self.inputs.positions)
        if key is not self.key and key != self.key:
            return now.difference_from(self.key, self.inputs.positions) or "the model"
        self.key = key  # the next comparison is by identity
        if difference := self.inputs.bind_state(now, symbols):
            return difference
        for position, copy in self.values:
            if not torch.equal(now.walk.objects[position], copy):
                return f"the value of {now.walk.path_of(position)}"
        return None


def _program_name(traced: TracedStep) -> str:
    """Returns a trace's meaning, and which of this rank's orders it has.

    Ranks may differ in the order of ops, and then all run rank 0's. But when the model changes the
    order, that is a new program.
    """
    meaning, order = traced.digest
    orders = _orders.setdefault(traced.job.model, {}).setdefault(meaning, [])
    if order not in orders:
        orders.append(order)
    return f"{meaning[:24]}-{orders.index(order)}"
