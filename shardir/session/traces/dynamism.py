"""Choosing the symbols of a step's next trace, and giving up those that do not work."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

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
from shardir.support.errors import MemoryLimitError, ShardirError


class _Remark(NamedTuple):
    """Tells the user that a number got no symbol, once it leaves the `value` that it had."""

    value: int | float | None
    say: Callable[[], None]


class Dynamism:
    """Learns from the calls so far which sizes and numbers the next trace should leave open.

    Everything is fixed until it changes. Then it gets a symbol, and one more trace covers all its
    values. A slot whose symbol does not work is fixed for good.
    """

    def __init__(self, batch: Any, options: Options) -> None:
        self._history = History(named_dims(batch, options.dynamic))
        self._is_on = options.dynamic is not False
        self._is_quiet = options.dynamic is True
        self._needs_bounds = options.memory_limit is not None
        self._has_headroom = True
        """Whether bounds are rounded up to a power of two, as long as the memory limit allows."""
        self._has_excused = False
        self._observed: Observed = {}
        self._largest: dict[Slot, int] = {}
        self._fixed: set[Slot] = set()
        self._proven: set[Slot] = set()
        """The slots whose symbols have been in a program."""
        self._compared: set[Slot] = set()
        """The dims that the last trace fixed by a comparison, which may have held by chance."""
        self._pending: dict[Slot, _Remark] = {}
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
        """Yields traces, from the most general to one without symbols, until the caller stops.

        `same` is tried first. `like` has the symbols of an earlier trace that takes this batch. The
        batch keeps those, so that a rank which traces again alone comes to the others' digest.
        """
        tried: list[Variables] = []
        is_excused = False
        while True:
            observed = slots_of(batch) | _numbers_of(state)
            proposals = chain([] if same is None else [same], self._proposals(observed, like, mode))
            variables = next(each for each in proposals if each not in tried or not each)
            tried.append(variables)
            if not variables:
                yield trace(variables)
                return
            try:
                outcome = trace_with_symbols(trace, variables, state)
            except ShardirError as error:
                trace(Variables())  # if this fails too, the fault is the model's or the batch's
                is_excused = is_excused or self._excuses(variables, observed)
                if not is_excused:
                    self.give_up(variables, error)
            else:
                self._note_fixed(outcome.fixed)
                yield outcome.traced

    def _excuses(self, variables: Variables, observed: Observed) -> bool:
        """Returns whether a failure may be due to this batch alone, as the first with a 1 may be.

        A dim of size 1 is traced as a larger one, which may not suit the dims that depend on it.
        """
        has_one = any(slot.dim is not None and observed[slot] == 1 for slot in variables.slots)
        is_first = has_one and not self._has_excused
        self._has_excused |= has_one
        return is_first

    def copy(self) -> "Dynamism":
        """Returns one that knows as much as this one, and does not learn with it."""
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def note_state(self, state: Snapshot) -> None:
        """Learns the numbers in the model's Python state, which only a trace finds."""
        self._history.observe(_numbers_of(state))

    def note_compiled(self, variables: Variables) -> None:
        """Learns that a program could be compiled with these symbols."""
        self._proven.update(variables.slots)

    def _note_fixed(self, fixed: Mapping[Slot, Cause]) -> None:
        """Learns from a trace in which these slots lost their symbols.

        A conversion fixes a slot at once. By default, a comparison must come in two traces
        in a row.
        """
        compared = {
            slot
            for slot, cause in fixed.items()
            if slot.dim is not None and not cause.is_conversion
        }
        for slot, cause in fixed.items():
            if cause.is_conversion:
                reason = "the code needs it as a plain number"
            elif slot in self._compared or (slot in compared and self._is_quiet):
                reason = "the code allows one size"
            else:
                continue
            file, line = cause.position
            self._fix([slot], f"{file}:{line}" if file else None, reason)
        self._compared = compared

    def give_up(self, variables: Variables, error: Exception) -> None:
        """Learns that a trace or a compile has failed with these symbols, and succeeded without.

        The newest symbols get the blame, and of those the numbers before the dims.
        """
        if self._needs_bounds and self._has_headroom and isinstance(error, MemoryLimitError):
            self._has_headroom = False
            return
        unproven = [slot for slot in variables.slots if slot not in self._proven]
        blamed = unproven or list(variables.slots)
        numbers = [slot for slot in blamed if slot.dim is None]
        where = error.where if isinstance(error, ShardirError) else None
        message = error.message if isinstance(error, ShardirError) else repr(error)
        self._fix(numbers or blamed, where, f"with a symbol in its place, {message}")

    def _proposals(
        self, observed: Observed, like: Variables | None, mode: Mode
    ) -> Iterator[Variables]:
        """Yields the sets of symbols to try, the last of them empty."""
        if not mode.evaluate:
            for slot, named in self._history.named.items():
                require_within(slot, observed.get(slot, 0), named)
        if self._is_on:
            self._history.observe(observed)
            self._observed = observed
            self._say_pending()
            bounds = {} if mode.evaluate else self._bounds(observed)
            fresh = self._history.variables(observed, bounds, self._fixed)
            if like is not None and self._fixed.isdisjoint(like.of_batch.slots):
                numbers = {slot: value for slot, value in fresh.slots.items() if not slot.in_batch}
                yield replace(like, slots={**like.of_batch.slots, **numbers})
            yield fresh
            # A dim that is now 1 may be one that the model broadcasts or squeezes.
            yield fresh.only(
                slot for slot in fresh.slots if slot.dim is None or observed[slot] != 1
            )
        yield Variables()

    def _bounds(self, observed: Observed) -> dict[Slot, Bounds]:
        """Returns the range of each symbol that has one.

        A memory limit is checked at the upper bounds. So with one, every dim has a bound, and a
        larger batch must compile again.
        """
        bounds = dict(self._history.named)
        if not self._needs_bounds:
            return bounds
        for slot, size in observed.items():
            least, most = bounds.get(slot, UNBOUNDED)
            if slot.dim is not None and most is None:
                largest = max(int(size), self._largest.get(slot, 2))
                self._largest[slot] = largest
                power_of_two = 1 << (largest - 1).bit_length()
                bounds[slot] = least, power_of_two if self._has_headroom else largest
        return bounds

    def _fix(self, slots: list[Slot], where: str | None, reason: str) -> None:
        """Gives these slots no more symbols, and tells the user when that starts to cost."""

        def say() -> None:
            if (where or reason) not in self._said:
                self._said.add(where or reason)
                remark_at(
                    where,
                    f"each value of {slots[0]} needs a trace and a program of its own: {reason}",
                )

        self._fixed.update(slots)
        if slots[0].dim is None:  # a number that is set just once costs nothing more
            self._pending[slots[0]] = _Remark(self._observed.get(slots[0]), say)
        elif not self._is_quiet:
            say()

    def _say_pending(self) -> None:
        for slot, remark in list(self._pending.items()):
            if self._observed.get(slot, remark.value) != remark.value:
                del self._pending[slot]
                remark.say()


def _numbers_of(state: Snapshot | None) -> dict[Slot, int | float]:
    return {Slot(name): number.value for name, number in state.numbers.items()} if state else {}
