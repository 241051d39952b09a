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
    """Gives a trace's symbols their values for one call: from the batch, then from Python state."""

    def __init__(self, traced: TracedStep) -> None:
        batch = traced.job.batch
        snapshot = traced.trace.surroundings.snapshot
        self.variables = traced.job.variables
        self.evaluates = traced.job.eval_mode
        self.tree = self.variables.tree(batch)
        self._shapes = self.variables.shapes(batch)
        self._dtypes = [tensor.dtype for tensor in trees.flatten(batch)[0]]

        # This trace may not have come by all the numbers that the last one did.
        in_state = {str(s): value for s, value in self.variables.slots.items() if not s.in_batch}
        self._state = {name: value for name, value in in_state.items() if name in snapshot.numbers}
        self.positions = tuple(snapshot.numbers[name].position for name in self._state)
        """Those of the symbolic numbers in a snapshot's key."""
        used = {*traced.symbols, *traced.trace.surroundings.effects.symbols}
        missing = sorted(in_state.keys() - self._state)
        self._lost = next((name for name in missing if in_state[name] in used), None)
        self.taken = {
            name: value.name for name, value in self._state.items() if value in traced.symbols
        }
        """The symbol of each number in Python state that the program computes with."""

        self._of_batch: list[Guard | Reading] = []
        """The conditions that the batch alone decides."""
        self._of_state: list[Guard | Reading] = []
        batch_symbols = set(self.variables.of_batch.symbols)
        for condition in (*traced.guards, *traced.trace.readings):
            if batch_symbols.issuperset(_symbols_of(condition)):
                self._of_batch.append(condition)
            else:
                self._of_state.append(condition)
        self._bind_shapes = lru_cache(_MAX_REMEMBERED)(self._values_for)

    def bind_batch(self, batch: Any, symbols: dict[str, Any]) -> list[torch.Tensor] | None:
        """Returns the batch's tensors and fills in `symbols`, or None if the trace does not fit."""
        numbers: list[tuple[Any, Any]] = []
        leaves = leaves_of(self.tree, batch, numbers)
        if leaves is None or [leaf.dtype for leaf in leaves] != self._dtypes:
            return None
        if not trees.in_same_order(self.tree, batch):  # the model may loop over a dict
            return None
        shapes = [leaf.shape for leaf in leaves]
        if not self.variables:
            return leaves if shapes == self._shapes else None
        if any(not isinstance(number, int | float) for _, number in numbers):
            return None
        types = tuple(type(number) for _, number in numbers)  # or 1 and 1.0 would share an entry
        values = self._bind_shapes(tuple(shapes), tuple(numbers), types)
        symbols.update(values or {})
        return None if values is None else leaves

    def bind_state(self, now: Snapshot, symbols: dict[str, Any]) -> str | None:
        """Fills in `symbols` from Python state. Returns the name of a number that does not fit."""
        if self._lost:  # the trace has used it, but reached it under another name
            return self._lost
        for (name, declared), position in zip(self._state.items(), self.positions, strict=True):
            if not bind([(declared, now.walk.numbers.get(position))], symbols):
                return name
        for condition in self._of_state:
            if not _holds(condition, symbols):
                involved = _symbols_of(condition)
                names = (name for name, value in self._state.items() if value in involved)
                return next(names, "a number")
        return None

    def _values_for(
        self, shapes: Sequence[torch.Size], numbers: Sequence[tuple[Symbolic, Any]], _types: object
    ) -> dict[str, Any] | None:
        """Returns the symbols' values for a batch, or None if they break a condition."""
        if list(map(len, shapes)) != list(map(len, self._shapes)):
            return None
        dims = (
            pair
            for both in zip(self._shapes, shapes, strict=True)
            for pair in zip(*both, strict=True)
        )
        values: dict[str, Any] = {}
        if not bind([*dims, *numbers], values):
            return None
        return values if all(_holds(condition, values) for condition in self._of_batch) else None


def _symbols_of(condition: Guard | Reading) -> list[Any]:
    if isinstance(condition, Reading):
        return symbols_behind(condition.values)
    return symbols_in(condition)


def _holds(condition: Guard | Reading, symbols: dict[str, Any]) -> bool:
    try:
        return condition.holds(symbols)
    except (ArithmeticError, ValueError, KeyError):
        return False  # a new trace will raise it as the model's error
