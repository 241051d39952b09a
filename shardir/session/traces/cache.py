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

_BATCH = "the batch's shapes, numbers or strings"


class Selection(NamedTuple):
    """The trace that holds for one call, with that call's tensors and the values of its symbols."""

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
        """The tensors from outside the model that the program takes."""
        return [self.snapshot.walk.objects[position] for position in self.guard.captured]


class TraceCache:
    """Keeps the guards of one model's traces, and traces again when none of them holds.

    It never communicates. Ranks may trace at different steps, and only their digests must agree.
    A trace is reused only if its guard covers all that it read. One with a gap serves one call.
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

        The ranks may yet refuse the call because their batches differ. Had each learnt from its
        own, they would choose different symbols for good batches too.
        """
        if self._unconfirmed:
            self._guards, self.dynamism = self._unconfirmed
        self._unconfirmed = self._guards, self.dynamism
        found = self._find(batch, mode)
        if isinstance(found, str):
            return self._trace(batch, mode, found)
        if not self.is_compiled(found.guard.digest):
            return self._trace(batch, mode, "the cache was full", found)
        return found

    def confirm(self) -> None:
        """Keeps what the last selection has taught, now that all ranks have agreed to run it."""
        self._unconfirmed = None

    def select_fixed(self, batch: Any, mode: Mode) -> Selection:
        """Returns a trace without symbols, for a batch whose program failed with them."""
        traced = self._source.trace(batch, mode, self._note_scope, Variables())
        return self._keep(self._selection(traced, batch, mode, _BATCH) or _refuse_nan(batch))

    def forget(self, guard: TraceGuard) -> None:
        """Drops all guards for the program of this one."""
        self._guards = [other for other in self._guards if other.digest != guard.digest]

    def forget_snapshots(self) -> None:
        """Lets go of the model's old tensors, which starting the first program has replaced."""
        self.confirm()
        self._snapshots.clear()

    def _find(self, batch: Any, mode: Mode) -> Selection | str:
        """Returns the selection for a guard that holds, or else why the nearest one does not."""
        settings = self._source.settings(mode)
        misses: list[tuple[int, str]] = []  # how far each guard is from holding, and why
        snapshots: dict[Scope, Snapshot] = {}
        for guard in self._guards:
            if guard.settings != settings:
                misses.append((2, "the optimizer's groups or the mode"))
                continue
            symbols: dict[str, Any] = {}
            leaves = guard.inputs.bind_batch(batch, symbols)
            if leaves is None:
                misses.append((1, _BATCH))
                continue
            if guard.gap:
                misses.append((0, f"the value that it gets at {guard.gap.where}"))
                continue
            now = snapshots.get(guard.scope) or self._snapshot(mode, guard.scope)
            snapshots[guard.scope] = now
            difference = guard.difference(now, symbols)
            if difference is None:
                self._put_first(guard)
                return Selection(guard, now, leaves, symbols, None)
            misses.append((0, difference))
        _, cause = min(misses, key=lambda miss: miss[0], default=(0, ""))
        return cause

    def _snapshot(self, mode: Mode, scope: Scope) -> Snapshot:
        """Returns the Python state as it is now, reusing the last snapshot if that is current."""
        roots = self._source.roots(mode)
        old = self._snapshots.get((mode.evaluate, scope))
        if old and old.is_current(roots):
            return old
        new = self._snapshots[mode.evaluate, scope] = Snapshot(roots, scope)
        return new

    def _trace(
        self, batch: Any, mode: Mode, cause: str, held: Selection | None = None
    ) -> Selection:
        """Traces with the most general symbols that work for this call.

        `held` is a selection whose guard holds, but whose program is gone. Its symbols come first.
        """
        alike = [guard for guard in self._guards if guard.inputs.evaluates == mode.evaluate]
        if held:
            state = held.snapshot
        else:
            state = self._snapshot(mode, alike[0].scope) if alike else None
        fitting = (each.inputs for each in alike if each.inputs.bind_batch(batch, {}) is not None)
        like = next((inputs.variables for inputs in fitting), None)
        same = held.guard.inputs.variables if held else None
        trace = partial(self._source.trace, batch, mode, self._note_scope)
        self.dynamism = self.dynamism.copy()
        began = time.perf_counter()
        for traced in self.dynamism.traces(trace, batch, state, like, same, mode):
            if found := self._selection(traced, batch, mode, cause):
                self.dynamism.note_state(found.snapshot)
                self._remark_on_gap(found.guard.gap, time.perf_counter() - began)
                return self._keep(found)
        _refuse_nan(batch)

    def _note_scope(self, scope: Scope) -> None:
        self.last_scope = scope

    def _remark_on_gap(self, gap: Gap | None, seconds: float) -> None:
        """Tells the user of a gap at its second trace, as the first may have filled a cache."""
        if not gap or gap.where in self._remarked:
            return
        if any(guard.gap == gap for guard in self._guards):
            self._remarked.add(gap.where)
            remark_at(
                gap.where,
                f"the forward pass {gap.deed}, and no guard can tell whether that gives the same "
                f"as before. So it is traced again at every step, which takes {seconds:.2g} s. To "
                "save that, get the value in the loop, and pass it in the batch or set it as an "
                "attribute",
            )

    def _selection(
        self, traced: TracedStep, batch: Any, mode: Mode, cause: str
    ) -> Selection | None:
        """Returns None if the trace, made at its symbols' examples, does not hold for this call."""
        guard = TraceGuard.of(traced, self._source.settings(mode))
        snapshot = traced.trace.surroundings.snapshot
        if guard.inputs.positions:  # the trace's own has the symbols in it
            snapshot = Snapshot(snapshot.roots, guard.scope)
        symbols: dict[str, Any] = {}
        leaves = guard.inputs.bind_batch(batch, symbols)
        if leaves is None or guard.inputs.bind_state(snapshot, symbols):
            return None
        return Selection(guard, snapshot, leaves, symbols, traced, cause)

    def _keep(self, found: Selection) -> Selection:
        """Adds a new trace's guard, in place of those with gaps that it makes useless."""
        guard = found.guard
        if found.cause and not guard.gap and self.is_compiled(guard.digest):
            self._note_needless(found.cause)
        self._guards = [
            other for other in self._guards if not (other.gap and other.settings == guard.settings)
        ]
        self._put_first(guard)
        self._snapshots[guard.inputs.evaluates, guard.scope] = found.snapshot
        # A snapshot keeps objects alive, which defeats weak references, so keep only useful ones.
        scopes = () if guard.gap else {each.scope for each in self._guards}
        self._snapshots = {key: kept for key, kept in self._snapshots.items() if key[1] in scopes}
        return found

    def _put_first(self, guard: TraceGuard) -> None:
        if not self._guards or self._guards[0] is not guard:
            others = [other for other in self._guards if other is not guard]
            self._guards = [guard, *others][:MAX_GUARDS]

    def _note_needless(self, cause: str) -> None:
        """Counts a trace that led to a known program. Warns once, when that happens often."""
        self._needless_traces[cause] += 1
        frequent = [each for each, count in self._needless_traces.items() if count >= OFTEN]
        if frequent == [cause] and self._needless_traces[cause] == OFTEN:
            logger.warning(
                "shardir: %s keeps changing, so the model's Python runs again at each change. The "
                "results are right and the programs are reused, but each such step pays for a "
                "trace; a buffer would cost nothing",
                cause,
            )


def _refuse_nan(batch: Any) -> NoReturn:
    """Raises for a batch that even its own trace does not hold for."""
    raise ShardirError(
        f"the batch {describe(batch)} is not equal to itself; replace its NaN by a tensor"
    )
