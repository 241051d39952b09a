"""The batches and the numbers that one trace takes."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from shardir.dialects.sizes import Guard, Symbolic, symbols_in
from shardir.frontend.guards.snapshot import Snapshot
from shardir.frontend.traced_step import TracedStep
from shardir.frontend.tracing.readings import Reading
from shardir.frontend.tracing.tape import symbols_behind
from shardir.frontend.tracing.variables import bind
from shardir.interop import trees
from shardir.runtime.signature import leaves_of

_MAX_REMEMBERED = 4096


class InputGuard:
    """Gives the trace's symbols their values for one call, first from the batch and then from Python state."""

    def __init__(self, traced: TracedStep) -> None:
        batch, snapshot = traced.job.batch, traced.trace.surroundings.snapshot
        self.variables, self.evaluates = traced.job.variables, traced.job.eval_mode
        self.tree, self._shapes = self.variables.tree(batch), self.variables.shapes(batch)
        self._dtypes = [tensor.dtype for tensor in trees.flatten(batch)[0]]
        # This trace may not have come by all the numbers that the last one did.
        in_state = {str(s): value for s, value in self.variables.slots.items() if not s.in_batch}
        self._state = {name: value for name, value in in_state.items() if name in snapshot.numbers}
        self.positions = tuple(snapshot.numbers[name].position for name in self._state)
        """Those of the symbolic numbers in a snapshot's key."""
        used = {*traced.symbols, *traced.trace.surroundings.effects.symbols}
        self._lost = next(
            (name for name in sorted(in_state.keys() - self._state) if in_state[name] in used), None
        )
        self.taken = {
            name: value.name for name, value in self._state.items() if value in traced.symbols
        }
        """The symbol of each number in Python state that the program computes with."""
        self._of_batch, self._of_state = list[Guard | Reading](), list[Guard | Reading]()
        batch_symbols = set(self.variables.of_batch.symbols)
        for condition in (*traced.guards, *traced.trace.readings):
            (
                self._of_batch
                if batch_symbols.issuperset(_symbols_of(condition))
                else self._of_state
            ).append(condition)
        self._bind_shapes = lru_cache(_MAX_REMEMBERED)(self._values_for)

    def bind_batch(self, batch: Any, symbols: dict[str, Any]) -> list[torch.Tensor] | None:
        """The batch's tensors in its own order, if the trace holds for such a batch."""
        leaves = leaves_of(self.tree, batch, numbers := [])
        if leaves is None or [leaf.dtype for leaf in leaves] != self._dtypes:
            return None
        if not trees.in_same_order(self.tree, batch):  # the model may loop over a dict
            return None
        shapes = [leaf.shape for leaf in leaves]
        if not self.variables:
            return leaves if shapes == self._shapes else None
        if any(not isinstance(number, int | float) for _, number in numbers):
            return None
        values = self._bind_shapes(
            tuple(shapes), tuple(numbers), tuple(type(number) for _, number in numbers)
        )
        symbols.update(values or {})
        return None if values is None else leaves

    def bind_state(self, now: Snapshot, symbols: dict[str, Any]) -> str | None:
        """The name of a number for whose value the trace does not hold, if there is one."""
        if self._lost:  # the trace has used it, but reached it under another name
            return self._lost
        for (name, declared), position in zip(self._state.items(), self.positions, strict=True):
            if not bind([(declared, now.walk.numbers.get(position))], symbols):
                return name
        for condition in self._of_state:
            if not _holds(condition, symbols):
                involved = _symbols_of(condition)
                return next(
                    (name for name, value in self._state.items() if value in involved), "a number"
                )
        return None

    def _values_for(
        self, shapes: Sequence[torch.Size], numbers: Sequence[tuple[Symbolic, Any]], _types: object
    ) -> dict[str, Any] | None:
        if list(map(len, shapes)) != list(map(len, self._shapes)):
            return None
        dims = (
            pair
            for both in zip(self._shapes, shapes, strict=True)
            for pair in zip(*both, strict=True)
        )
        fits = bind([*dims, *numbers], values := {})
        return (
            values
            if fits and all(_holds(condition, values) for condition in self._of_batch)
            else None
        )


def _symbols_of(condition: Guard | Reading) -> list[Any]:
    return (
        symbols_behind(condition.values)
        if isinstance(condition, Reading)
        else symbols_in(condition)
    )


def _holds(condition: Guard | Reading, symbols: dict[str, Any]) -> bool:
    try:
        return condition.holds(symbols)
    except (
        ArithmeticError,
        ValueError,
        KeyError,
    ):  # a new trace will raise it as the model's error
        return False
