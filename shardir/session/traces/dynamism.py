"""Choosing the symbols of a step's next trace, and giving up those that do not work."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from shardir.frontend.dynamic.history import History, Observed
from shardir.frontend.dynamic.named_dims import UNBOUNDED, named_dims, require_within
from shardir.frontend.dynamic.symbolic_trace import Tracer, trace_with_symbols
from shardir.frontend.guards.snapshot import Snapshot
from shardir.frontend.traced_step import TracedStep
from shardir.frontend.tracing.variables import Slot, Variables, slots_of
from shardir.interop.assumptions import Cause
from shardir.options.definitions import Options
from shardir.options.kinds import Bounds
from shardir.passes.remarks import remark_at
from shardir.session.traces.source import Mode
from shardir.support.errors import ShardirError


class Dynamism:
    """Everything is fixed until it changes. Then it gets a symbol, and one more trace covers all its values."""

    def __init__(self, batch: Any, options: Options) -> None:
        self._history = History(named_dims(batch, options.dynamic))
        self._is_on, self._is_quiet = options.dynamic is not False, options.dynamic is True
        self._needs_bounds, self._has_headroom = options.memory_limit is not None, True
        self._observed: Observed = {}
        self._largest: dict[Slot, int] = {}
        self._fixed: set[Slot] = set()
        self._proven: set[Slot] = set()
        """The slots whose symbols have been in a program."""
        self._compared: set[Slot] = set()
        """The dims that the last trace fixed by a comparison, which may have come out equal by chance."""
        self._pending: dict[Slot, tuple[int | float | None, Callable[[], None]]] = {}
        self._said: set[str | None] = set()

    def traces(
        self,
        trace: Tracer,
        batch: Any,
        state: Snapshot | None,
        like: Variables | None,
        same: Variables | None,
        mode: Mode,
    ) -> Iterator[TracedStep]:
        """Traces, from the most general to one without symbols, until the caller has one that holds for the call.

        `same` is tried first. `like` is of a trace that takes this batch, which then keeps its symbols, so that a rank
        which traces again on its own comes to the same digest as the others.
        """
        tried: list[Variables] = []
        while True:
            observed = slots_of(batch) | _numbers_of(state)
            proposals = chain([] if same is None else [same], self._proposals(observed, like, mode))
            tried.append(
                variables := next(each for each in proposals if each not in tried or not each)
            )
            if not variables:
                yield trace(variables)
                return
            try:
                outcome = trace_with_symbols(trace, variables, state)
            except ShardirError as error:
                trace(Variables())  # if this fails too, the fault is the model's or the batch's
                self.give_up(variables, error)
            else:
                self._note_fixed(outcome.fixed)
                yield outcome.traced

    def copy(self) -> "Dynamism":
        """Returns one that knows as much as this one, and does not learn with it."""
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def note_state(self, state: Snapshot) -> None:
        """A trace finds out which numbers the model reads."""
        self._history.observe(_numbers_of(state))

    def note_compiled(self, variables: Variables) -> None:
        self._proven.update(variables.slots)

    def _note_fixed(self, fixed: Mapping[Slot, Cause]) -> None:
        """After a trace in which these slots lost their symbols."""
        compared = {
            slot
            for slot, cause in fixed.items()
            if slot.dim is not None and not cause.is_conversion
        }
        for slot, cause in fixed.items():
            if (
                cause.is_conversion
                or slot in self._compared
                or (slot in compared and self._is_quiet)
            ):
                file, line = cause.position
                reason = (
                    "the code needs it as a plain number"
                    if cause.is_conversion
                    else "the code allows one size"
                )
                self._fix([slot], f"{file}:{line}" if file else None, reason)
        self._compared = compared

    def give_up(self, variables: Variables, error: Exception) -> None:
        """After a trace or a compile has failed with symbols, and succeeded without. The newest get the blame."""
        if self._needs_bounds and self._has_headroom and "memory_limit" in str(error):
            self._has_headroom = False
            return
        blamed = [slot for slot in variables.slots if slot not in self._proven] or list(
            variables.slots
        )
        numbers = [slot for slot in blamed if slot.dim is None]
        where, message = (
            (error.where, error.message) if isinstance(error, ShardirError) else (None, repr(error))
        )
        self._fix(numbers or blamed, where, f"with a symbol in its place, {message}")

    def _proposals(
        self, observed: Observed, like: Variables | None, mode: Mode
    ) -> Iterator[Variables]:
        for slot, bounds in self._history.named.items() if not mode.evaluate else ():
            require_within(slot, observed.get(slot, 0), bounds)
        if self._is_on:
            self._history.observe(observed)
            self._observed = observed
            self._say_pending()
            fresh = self._history.variables(
                observed, {} if mode.evaluate else self._bounds(observed), self._fixed
            )
            if like is not None and self._fixed.isdisjoint(like.of_batch.slots):
                numbers = {slot: value for slot, value in fresh.slots.items() if not slot.in_batch}
                yield replace(like, slots={**like.of_batch.slots, **numbers})
            yield fresh
            yield fresh.only(
                slot for slot in fresh.slots if slot.dim is None or observed[slot] != 1
            )
        yield Variables()

    def _bounds(self, observed: Observed) -> dict[Slot, Bounds]:
        """A memory limit is checked at the upper bounds, so with one, a larger batch must compile again."""
        bounds = dict(self._history.named)
        for slot, size in observed.items() if self._needs_bounds else ():
            least, most = bounds.get(slot, UNBOUNDED)
            if slot.dim is not None and most is None:
                largest = self._largest[slot] = max(int(size), self._largest.get(slot, 2))
                bounds[slot] = (
                    least,
                    1 << (largest - 1).bit_length() if self._has_headroom else largest,
                )
        return bounds

    def _fix(self, slots: list[Slot], where: str | None, reason: str) -> None:
        def say() -> None:
            if (where or reason) not in self._said:
                self._said.add(where or reason)
                remark_at(
                    where,
                    f"each value of {slots[0]} needs a trace and a program of its own: {reason}",
                )

        self._fixed.update(slots)
        if slots[0].dim is None:  # a number that is set just once costs nothing more
            self._pending[slots[0]] = self._observed.get(slots[0]), say
        elif not self._is_quiet:
            say()

    def _say_pending(self) -> None:
        for slot in [
            slot
            for slot, (value, _) in self._pending.items()
            if self._observed.get(slot, value) != value
        ]:
            self._pending.pop(slot)[1]()


def _numbers_of(state: Snapshot | None) -> dict[Slot, int | float]:
    return {Slot(name): number.value for name, number in state.numbers.items()} if state else {}
