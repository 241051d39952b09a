"""Finding the trace that stands for the model as it is now, or making one."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

from shardir.dialects.sizes import Values
from shardir.frontend.guards.gaps import Gap
from shardir.frontend.guards.scope import Scope
from shardir.frontend.guards.snapshot import Snapshot
from shardir.frontend.traced_step import TracedStep
from shardir.frontend.tracing.variables import Variables
from shardir.passes.remarks import remark_at
from shardir.runtime.signature import describe
from shardir.session.traces.dynamism import Dynamism
from shardir.session.traces.guard import TraceGuard
from shardir.session.traces.source import Mode, SourceModel
from shardir.support.errors import ShardirError

logger = logging.getLogger("shardir")

MAX_GUARDS = 256
"""The least recently used one goes first."""
OFTEN = 5
"""This many traces, or compiles, for one cause are worth a word to the user."""


class Selection(NamedTuple):
    """All that one call needs."""

    guard: TraceGuard
    snapshot: Snapshot
    leaves: list[torch.Tensor]
    symbols: Values
    traced: TracedStep | None
    """If the model was traced for this call."""
    cause: str = ""
    """Why no earlier trace would do."""

    @property
    def captured(self) -> list[torch.Tensor]:
        return [self.snapshot.walk.objects[position] for position in self.guard.captured]


class TraceCache:
    """It never communicates. Ranks may trace at different steps, and only their traces' digests must agree.

    A trace is reused only if its guard covers all that it read. One with a gap serves a single call.
    """

    def __init__(self, source: SourceModel, batch: Any) -> None:
        self._source = source
        self.dynamism = Dynamism(batch, source.options)
        self.is_compiled: Callable[[str], bool] = lambda _: False
        """Whether there is a program for a digest."""
        self._guards: list[TraceGuard] = []
        """The most recently used one comes first."""
        self._snapshots: dict[tuple[bool, Scope], Snapshot] = {}
        self.last_scope: Scope | None = None
        """What the latest trace could read, even if it failed."""
        self._remarked: set[str | None] = set()
        self._needless_traces: Counter[str] = Counter()
        self._unconfirmed: tuple[list[TraceGuard], Dynamism] | None = None
        """What to go back to if the last selection never runs."""

    def select(self, batch: Any, mode: Mode) -> Selection:
        """Returns the trace for a call. The cache learns nothing from it until `confirm`.

        The ranks may yet refuse the call because their batches differ. Had each learnt from its own, they would choose
        different symbols for good batches too.
        """
        self._guards, self.dynamism = self._unconfirmed or (self._guards, self.dynamism)
        self._unconfirmed = self._guards, self.dynamism
        found = self._find(batch, mode)
        if isinstance(found, str):
            return self._trace(batch, mode, found)
        return (
            found
            if self.is_compiled(found.guard.digest)
            else self._trace(batch, mode, "the cache was full", found)
        )

    def confirm(self) -> None:
        """Keeps what the last selection has taught, now that all ranks have agreed to run it."""
        self._unconfirmed = None

    def select_fixed(self, batch: Any, mode: Mode) -> Selection:
        """A trace without symbols, for a batch whose program could not be made with them."""
        traced = self._source.trace(batch, mode, self._note_scope, Variables())
        return self._keep(self._selection(traced, batch, mode, _BATCH) or _refuse_nan(batch))

    def forget(self, guard: TraceGuard) -> None:
        self._guards = [other for other in self._guards if other.digest != guard.digest]

    def forget_snapshots(self) -> None:
        """Lets go of the tensors that shardir itself has just replaced in the model, to start the first program."""
        self.confirm()
        self._snapshots.clear()

    def _find(self, batch: Any, mode: Mode) -> Selection | str:
        """A guard that holds, or else why the nearest one does not."""
        settings, causes = self._source.settings(mode), list[tuple[int, str]]()
        checked: dict[Scope, Snapshot] = {}
        for guard in self._guards:
            if guard.settings != settings:
                causes.append((2, "the optimizer's groups or the mode"))
            elif (leaves := guard.inputs.bind_batch(batch, symbols := {})) is None:
                causes.append((1, _BATCH))
            elif guard.gap:
                causes.append((0, f"the value that it gets at {guard.gap.where}"))
            else:
                now = checked[guard.scope] = checked.get(guard.scope) or self._snapshot(
                    mode, guard.scope
                )
                if (difference := guard.difference(now, symbols)) is None:
                    self._put_first(guard)
                    return Selection(guard, now, leaves, symbols, None)
                causes.append((0, difference))
        return min(causes, key=lambda cause: cause[0], default=(0, ""))[1]

    def _snapshot(self, mode: Mode, scope: Scope) -> Snapshot:
        roots, old = self._source.roots(mode), self._snapshots.get((mode.evaluate, scope))
        if old and old.is_current(roots):
            return old
        new = self._snapshots[mode.evaluate, scope] = Snapshot(roots, scope)
        return new

    def _trace(
        self, batch: Any, mode: Mode, cause: str, held: Selection | None = None
    ) -> Selection:
        """With the symbols of the guard that has `held`, or else the most general ones that work for this call."""
        alike = [guard for guard in self._guards if guard.inputs.evaluates == mode.evaluate]
        state = held.snapshot if held else self._snapshot(mode, alike[0].scope) if alike else None
        like = next(
            (
                guard.inputs.variables
                for guard in alike
                if guard.inputs.bind_batch(batch, {}) is not None
            ),
            None,
        )
        trace = partial(self._source.trace, batch, mode, self._note_scope)
        self.dynamism = self.dynamism.copy()
        began = time.perf_counter()
        for traced in self.dynamism.traces(
            trace, batch, state, like, held and held.guard.inputs.variables, mode
        ):
            if found := self._selection(traced, batch, mode, cause):
                self.dynamism.note_state(found.snapshot)
                self._remark_on_gap(found.guard.gap, time.perf_counter() - began)
                return self._keep(found)
        _refuse_nan(batch)

    def _note_scope(self, scope: Scope) -> None:
        self.last_scope = scope

    def _remark_on_gap(self, gap: Gap | None, seconds: float) -> None:
        """Waits for the second trace with this gap, since the first may only have filled a cache."""
        if (
            gap
            and gap.where not in self._remarked
            and any(guard.gap == gap for guard in self._guards)
        ):
            self._remarked.add(gap.where)
            remark_at(
                gap.where,
                f"the forward pass {gap.deed}, and no guard can tell whether that gives the same as before. So it is "
                f"traced again at every step, which takes {seconds:.2g} s. To save that, get the value in the loop, "
                "and pass it in the batch or set it as an attribute",
            )

    def _selection(
        self, traced: TracedStep, batch: Any, mode: Mode, cause: str
    ) -> Selection | None:
        """None if the trace, which was made at its symbols' examples, does not hold for this call."""
        guard, snapshot = (
            TraceGuard.of(traced, self._source.settings(mode)),
            traced.trace.surroundings.snapshot,
        )
        if guard.inputs.positions:  # the trace's own has the symbols in it
            snapshot = Snapshot(snapshot.roots, guard.scope)
        leaves = guard.inputs.bind_batch(batch, symbols := {})
        if leaves is None or guard.inputs.bind_state(snapshot, symbols):
            return None
        return Selection(guard, snapshot, leaves, symbols, traced, cause)

    def _keep(self, found: Selection) -> Selection:
        guard = found.guard
        if found.cause and not guard.gap and self.is_compiled(guard.digest):
            self._note_needless(found.cause)
        self._guards = [
            other for other in self._guards if not (other.gap and other.settings == guard.settings)
        ]
        self._put_first(guard)
        self._snapshots[guard.inputs.evaluates, guard.scope] = found.snapshot
        scopes = (
            () if guard.gap else {each.scope for each in self._guards}
        )  # a snapshot defeats weak references
        self._snapshots = {key: kept for key, kept in self._snapshots.items() if key[1] in scopes}
        return found

    def _put_first(self, guard: TraceGuard) -> None:
        if not self._guards or self._guards[0] is not guard:
            self._guards = [guard, *(other for other in self._guards if other is not guard)][
                :MAX_GUARDS
            ]

    def _note_needless(self, cause: str) -> None:
        self._needless_traces[cause] += 1
        frequent = [each for each, count in self._needless_traces.items() if count >= OFTEN]
        if frequent == [cause] and self._needless_traces[cause] == OFTEN:
            logger.warning(
                "shardir: %s keeps changing, so the model's Python runs again at each change. The results are right "
                "and the programs are reused, but each such step pays for a trace; a buffer would cost nothing",
                cause,
            )


def _refuse_nan(batch: Any) -> NoReturn:
    raise ShardirError(
        f"the batch {describe(batch)} is not equal to itself; replace its NaN by a tensor"
    )


_BATCH = "the batch's shapes, numbers or strings"
