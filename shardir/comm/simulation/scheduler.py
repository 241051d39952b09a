"""A thread for each simulated rank. They run one at a time, in a fixed order, and meet to communicate."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from shardir.support.errors import ShardirError

T = TypeVar("T")
R = TypeVar("R")

_SHOWN = 8
"""The most ranks that an error lists."""


class _Cancelled(BaseException):
    """Unwinds a rank once the run has failed."""


class _Key(NamedTuple):
    """Ranks meet if they agree on who takes part, and on what for."""

    ranks: tuple[int, ...]
    name: str


@dataclass
class _Meeting:
    values: dict[int, Any] = field(default_factory=dict)
    result: Any = None


class Scheduler:
    """Runs a function for each rank. Only the thread whose turn it is touches this object, so it needs no lock."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._threads: list[threading.Thread] = []
        self._gates: list[SimpleQueue[None]] = []
        self._ready: deque[int] = deque()
        self._waiting: dict[int, _Key] = {}
        self._meetings: dict[_Key, _Meeting] = {}
        self._error: BaseException | None = None
        self._to_caller: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        """Work for the thread that called `run`, and None once the last rank has finished."""

    def run(self, function: Callable[[int], T]) -> list[T]:
        """Raises the first exception of any rank, or of the calling thread, after every thread has ended."""
        self._finish()  # a run that was interrupted while it was being cancelled
        results: dict[int, T] = {}
        self._ready, self._meetings, self._error = deque(range(self._count)), {}, None
        self._gates = [SimpleQueue() for _ in self._ready]
        self._threads = [
            threading.Thread(
                target=self._live, args=(rank, function, results), name=f"rank {rank}", daemon=True
            )
            for rank in self._ready
        ]
        try:
            self._pass_turn()
            self._finish()
        except BaseException as interrupt:
            self._error = interrupt
            self._finish()
        error, self._error, self._meetings = self._error, None, {}
        if error is not None:
            raise error
        return [results[rank] for rank in range(self._count)]

    def meet(
        self, rank: int, ranks: tuple[int, ...], name: str, value: T, act: Callable[[list[T]], R]
    ) -> R:
        """Blocks until all of `ranks` have come under the same name. All get one call of `act` on their values."""
        if not self._threads:
            raise ShardirError("a simulated rank can communicate only inside World.run")
        key = _Key(ranks, name)
        meeting = self._meetings.setdefault(key, _Meeting())
        meeting.values[rank] = value
        if len(meeting.values) < len(ranks):
            self._waiting[rank] = key
            self._pass_turn()
            self._take_turn(rank)
        else:
            meeting.result = act([meeting.values[peer] for peer in ranks])
            del self._meetings[key]
            self._ready.extend(peer for peer in ranks if self._waiting.pop(peer, None))
        return meeting.result

    def on_caller(self, function: Callable[[], R]) -> R:
        """Calls a function, which must not communicate, in the thread that called `run`."""
        if threading.current_thread() not in self._threads:
            return function()
        future: Future[R] = Future()
        self._to_caller.put(partial(_fulfil, future, function))
        return future.result()

    def _finish(self) -> None:
        """Serves the ranks until the last has finished, and joins their threads."""
        has_started = any(thread.ident is not None for thread in self._threads)
        while has_started and self._gates and (work := self._to_caller.get()):
            work()
        for thread in self._threads:
            if thread.ident is not None:
                thread.join()
        self._threads, self._to_caller = [], SimpleQueue()

    def _live(self, rank: int, function: Callable[[int], T], results: dict[int, T]) -> None:
        try:
            self._take_turn(rank)
            results[rank] = function(rank)
        except _Cancelled:
            pass
        except BaseException as error:
            error.add_note(f"(on simulated rank {rank})")
            self._error = self._error or error
        finally:
            self._pass_turn()

    def _take_turn(self, rank: int) -> None:
        self._gates[rank].get()
        if self._error is not None:
            raise _Cancelled

    def _pass_turn(self) -> None:
        """A thread starts at its first turn, so that no interrupt can leave one that waits for ever."""
        if self._waiting and not self._ready:
            self._error = self._error or self._deadlock()
            self._ready.extend(self._waiting)
            self._waiting.clear()
        if not self._ready:
            self._gates = []
            self._to_caller.put(None)
            return
        rank = self._ready.popleft()
        is_first_turn = self._threads[rank].ident is None
        self._gates[rank].put(None)
        if is_first_turn:
            self._threads[rank].start()

    def _deadlock(self) -> ShardirError:
        lines = []
        for rank, key in sorted(self._waiting.items())[:_SHOWN]:
            absent = [peer for peer in key.ranks if peer not in self._meetings[key].values]
            lines.append(f"rank {rank} waits for ranks {absent[:_SHOWN]} in {key.name}")
        return ShardirError("the ranks deadlock: " + "; ".join(lines))


def _fulfil(future: Future[R], function: Callable[[], R]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
