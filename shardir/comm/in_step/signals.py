"""Running signal handlers between two steps, and between the same two on every rank.

Python runs a handler wherever the main thread happens to be, and a signal reaches the ranks at
different times, or only some of them. A handler that saves would then mix two steps. So a stand-in
takes each handler's place and only notes the signal. The rank reports it at the meeting that begins
its next step, and there every rank runs its own handler.
"""

from __future__ import annotations

import inspect
import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from types import CodeType, FrameType
from typing import ClassVar

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardir.comm.in_step.blocks import OpenBlock
from shardir.comm.interrupts import FOR_THE_JOB, Handler, StandIn, handlers_of, is_main_thread

FOR_ONE_RANK = (signal.SIGALRM, signal.SIGCHLD)
"""Timers, and the death of a data loader's worker.

The other ranks hear of these only if the handler makes a call.
"""

PATIENCE_SECONDS = 10.0
"""How long a signal waits for the start of a step. torchrun kills a rank 30 s after SIGTERM."""

_TICKS = 10
"""How often the main thread is woken within `PATIENCE_SECONDS`."""

_TICK = signal.SIGURG
"""Wakes the main thread while a signal waits. It is ignored by default, so a late one is safe."""

_OPTIMIZER_FILE = inspect.getfile(torch.optim.Optimizer)

logger = logging.getLogger("shardir")


class Signals:
    """The signals that this rank has received, and whose handlers have yet to run."""

    def __init__(self, is_in_call: Callable[[], bool]) -> None:
        self._is_in_call = is_in_call
        self._pid = os.getpid()
        self._waiting: dict[int, float] = {}
        """When each signal came."""
        self._unreported: set[int] = set()
        """The signals whose handlers this rank has started alone."""
        self._has_stopped = False
        """Whether a handler has raised, as it does to end the run."""
        self._running = 0
        """How many handlers are running, one inside another."""
        self._idle_ticks = 0
        self._timer: threading.Timer | None = None
        self._has_optimizer = False
        """Whether an optimizer has ever stepped. If not, no step waits for one."""
        self._awaits_update = False
        """Whether the loop is between the model's part of a step and its optimizer's."""
        register_optimizer_step_post_hook(self._note_update)
        _Deferring.signals = self

    def before_call(self, block: OpenBlock) -> None:
        """Gives any new handler its stand-in, and runs the due ones that need no other rank."""
        if not is_main_thread():
            return
        self._idle_ticks = 0
        if block.numbered or block.saves or block.restores:
            for number, handler in handlers_of(FOR_THE_JOB + FOR_ONE_RANK).items():
                signal.signal(number, _Deferring(handler))
                if _is_running(handler):  # its signal came before it had a stand-in
                    self._unreported.add(number)
        self._run_alone(number for number in self._due(block) if number in FOR_ONE_RANK)

    def after_call(self, block: OpenBlock) -> None:
        """Notes whether the step goes on after this block, until the optimizer has run."""
        self._awaits_update |= block.awaits_update and self._has_optimizer

    def to_report(self, block: OpenBlock) -> frozenset[int]:
        """Returns the signals whose handlers all ranks should run before this block."""
        due = (number for number in self._due(block) if number in FOR_THE_JOB)
        return frozenset(self._unreported).union(due)

    def left_at_exit(self) -> frozenset[int]:
        """Returns the signals that came too late for any step, unless a handler ended the run."""
        return frozenset(() if self._has_stopped else self._waiting.keys() & FOR_THE_JOB)

    def run(self, reported: frozenset[int]) -> None:
        """Runs the handlers that the ranks have agreed on, but for those already started here."""
        numbers = sorted(reported - self._unreported)
        self._unreported.clear()
        for number in numbers:
            self._run(number)

    def receive(self, number: int) -> bool:
        """Takes charge of a signal. Returns False if its handler should simply run now."""
        if os.getpid() != self._pid or not dist.is_initialized():
            return False  # a forked child, or a job that has ended, holds no meetings
        if number == signal.SIGINT and number in self._waiting:  # the second Ctrl-C
            del self._waiting[number]
            return False
        is_stopping = not self._waiting.keys().isdisjoint(FOR_THE_JOB)
        if number in FOR_ONE_RANK and not (is_stopping or self._awaits_update or self._is_busy()):
            self._run_alone([number])
            return True
        if number == signal.SIGINT:
            logger.warning(
                "shardir: stopping all ranks before the next step; interrupt again to stop now"
            )
        self._waiting.setdefault(number, time.monotonic())
        self._tick_soon()
        return True

    def _due(self, block: OpenBlock) -> list[int]:
        """Returns the signals to handle before this block: if it begins a step, or once overdue."""
        if not self._waiting or self._running or not is_main_thread() or _is_in_optimizer():
            return []
        begins_step = block.numbered and not self._awaits_update
        is_overdue = time.monotonic() - min(self._waiting.values()) > PATIENCE_SECONDS
        numbers = sorted(self._waiting) if begins_step or is_overdue else []
        # A launcher's SIGTERM ends a loader's workers too, and the error about that must not come
        # before the save.
        return [number for number in numbers if number in FOR_THE_JOB] or numbers

    def _run_alone(self, numbers: Iterable[int]) -> None:
        """Runs handlers without the other ranks' agreement.

        The signal counts as unreported meanwhile, so that a handler which makes a call, such as a
        save, has the others run theirs. One for the job stays so until a meeting.
        """
        for number in numbers:
            self._unreported.add(number)
            try:
                self._run(number)
            finally:
                if number in FOR_ONE_RANK:
                    self._unreported.discard(number)

    def _run(self, number: int) -> None:
        self._waiting.pop(number, None)
        handler = signal.getsignal(number)
        handler = handler.handler if isinstance(handler, StandIn) else handler
        self._running += 1
        self._has_stopped = True  # it stays so if the handler raises
        try:
            if callable(handler):
                handler(number, inspect.currentframe())
            self._has_stopped = False
        finally:
            self._running -= 1

    def _tick_soon(self) -> None:
        if self._timer is None:
            signal.signal(_TICK, self._tick)
            wake = (threading.main_thread().ident, _TICK)
            self._timer = threading.Timer(PATIENCE_SECONDS / _TICKS, signal.pthread_kill, wake)
            self._timer.daemon = True
            self._timer.start()

    def _tick(self, *_: object) -> None:
        """Runs the handlers of a rank that makes no more calls.

        Each tick sets the next, so a long wait for the GPU, in which Python runs no handler, counts
        as one.
        """
        self._timer = None
        if not self._waiting:
            return
        self._idle_ticks = 0 if self._is_busy() else self._idle_ticks + 1
        self._tick_soon()
        if self._idle_ticks >= _TICKS:
            self._idle_ticks = 0
            # The job's signals go first, for the reason given in `_due`.
            self._run_alone(sorted(self._waiting, key=lambda number: number in FOR_ONE_RANK))

    def _is_busy(self) -> bool:
        return self._is_in_call() or self._running > 0 or _is_in_optimizer()

    def _note_update(self, *_: object) -> None:
        self._has_optimizer = True
        self._awaits_update = False


class _Deferring(StandIn):
    """The installed handler of a signal, which hands it to `Signals`."""

    signals: ClassVar[Signals]
    """The newest, since a stand-in stays in place when the script makes a new process group."""

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A newer handler may call the one that it has replaced, which must then run at once.
        is_chained = signal.getsignal(number) is not self
        if is_chained or not self.signals.receive(number):
            self.handler(number, frame)


def _is_in_optimizer() -> bool:
    """Whether this thread is inside `optimizer.step()`.

    Hooks could not tell, since none runs after an error.
    """
    return any(code.co_filename == _OPTIMIZER_FILE for code in _running_code())


def _is_running(handler: Handler) -> bool:
    """Whether a handler, be it a function or a callable object, is on this thread's stack."""
    function = handler.func if isinstance(handler, partial) else handler
    own = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return any(code is own for code in _running_code())


def _running_code() -> list[CodeType]:
    return [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
