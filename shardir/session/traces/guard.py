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
"""For each model and each meaning that a trace of it has had, the orders of ops in which it has come."""


@dataclass(eq=False)
class TraceGuard:
    """Objects go by their position in a snapshot, so a guard also holds after they are replaced by equal ones."""

    digest: str
    """The name of the trace's program, which is the same on every rank."""
    settings: object
    """What the trace depends on outside the model, such as the optimizer's groups."""
    inputs: InputGuard
    scope: Scope
    key: tuple[Any, ...]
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
        around, inputs = traced.trace.surroundings, InputGuard(traced)
        index = around.snapshot.walk.index
        captured = [index[id(tensor)] for tensor in traced.captured.values()]
        read = [tensor for tensor, value in traced.trace.outside if value.was_read]
        values = [(index[id(tensor)], tensor.detach().clone()) for tensor in read]
        key = around.snapshot.key_without(inputs.positions)
        return TraceGuard(
            _program_name(traced),
            settings,
            inputs,
            around.scope,
            key,
            captured,
            values,
            around.effects,
            traced.trace.call,
            around.gap,
            around.gap and traced.forward_digest,
        )

    def require_same_forward(self, again: TraceGuard) -> None:
        """Raises unless a later trace, made for another backward pass of the same call, has the same forward pass."""
        if self.gap and again.forward != self.forward:
            raise ShardirError(
                f"this backward pass must repeat its forward pass, which {self.gap.deed} and now gets another value; "
                "change it after backward(), or get it in the loop and pass it as an argument",
                self.gap.where,
            )

    def require_same_backward(self, then: Snapshot) -> None:
        """Raises if the loop has changed what the backward pass reads since the call, for which it was traced."""
        if place := next(
            (place for place in then.changed_for_backward() if place not in self.effects.places),
            None,
        ):
            raise ShardirError(
                f"{place} has changed since the forward pass, and a hook or an autograd function reads it in the "
                "backward pass, which was compiled with the call; set it before the call"
            )

    def difference(self, now: Snapshot, symbols: dict[str, Any]) -> str | None:
        """What has changed since the trace, if anything. Adds the numbers in Python state to the batch's `symbols`."""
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

    Ranks may differ in the order, and then all run rank 0's. But when the model changes it, that is a new program.
    """
    meaning, order = traced.digest
    orders = _orders.setdefault(traced.job.model, {}).setdefault(meaning, [])
    if order not in orders:
        orders.append(order)
    return f"{meaning[:24]}-{orders.index(order)}"
