"""A thread for each simulated rank. They run one at a time, in a fixed order."""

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
class _Gathering:
    """What the ranks that have reached an operation have brought, and at last its result."""

    values: dict[int, Any] = field(default_factory=dict)
    result: Any = None


class Scheduler:
    """Runs a function for each rank, and switches ranks whenever one must wait for others.

    Only the thread whose turn it is touches this object, so it needs no lock.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._threads: list[threading.Thread] = []
        self._gates: list[SimpleQueue[None]] = []
        """A rank's thread waits at its gate for its turn. There are none once all have finished."""
        self._ready: deque[int] = deque()
        self._waiting: dict[int, _Key] = {}
        self._gatherings: dict[_Key, _Gathering] = {}
        self._error: BaseException | None = None
        self._to_caller: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        """Work for the thread that called `run`, and None once the last rank has finished."""

    def run(self, function: Callable[[int], T]) -> list[T]:
        """Returns the function's result for each rank.

        It raises the first exception of any rank, or of the calling thread, after every thread has
        ended.
        """
        self._finish()  # a run that was interrupted while it was being cancelled
        results: dict[int, T] = {}
        self._ready = deque(range(self._count))
        self._gatherings = {}
        self._error = None
        self._gates = [SimpleQueue() for _ in self._ready]
        self._threads = [
            threading.Thread(
                target=self._run_rank,
                args=(rank, function, results),
                name=f"rank {rank}",
                daemon=True,
            )
            for rank in self._ready
        ]
        try:
            self._pass_turn()
            self._finish()
        except BaseException as interrupt:
            self._error = interrupt  # each rank is cancelled at its next turn
            self._finish()
        error = self._error
        self._error = None
        self._gatherings = {}
        if error is not None:
            raise error
        return [results[rank] for rank in range(self._count)]

    def meet(
        self, rank: int, ranks: tuple[int, ...], name: str, value: T, act: Callable[[list[T]], R]
    ) -> R:
        """Waits until all of `ranks` have come under the same name.

        The last to come calls `act` on their values, and all return that one result.
        """
        if not self._threads:
            raise ShardirError("a simulated rank can communicate only inside World.run")
        key = _Key(ranks, name)
        gathering = self._gatherings.setdefault(key, _Gathering())
        gathering.values[rank] = value
        if len(gathering.values) < len(ranks):
            self._waiting[rank] = key
            self._pass_turn()
            self._take_turn(rank)
        else:
            gathering.result = act([gathering.values[peer] for peer in ranks])
            del self._gatherings[key]
            self._ready.extend(peer for peer in ranks if self._waiting.pop(peer, None))
        return gathering.result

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
        self._threads = []
        self._to_caller = SimpleQueue()

    def _run_rank(self, rank: int, function: Callable[[int], T], results: dict[int, T]) -> None:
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
        """Waits for this rank's turn, and unwinds the rank if the run has failed meanwhile."""
        self._gates[rank].get()
        if self._error is not None:
            raise _Cancelled

    def _pass_turn(self) -> None:
        """Lets the next ready rank run. If all that remain are waiting, that is a deadlock.

        A thread starts only at its first turn, so that no interrupt can leave one that waits for
        ever.
        """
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
            absent = [peer for peer in key.ranks if peer not in self._gatherings[key].values]
            lines.append(f"rank {rank} waits for ranks {absent[:_SHOWN]} in {key.name}")
        return ShardirError("the ranks deadlock: " + "; ".join(lines))


def _fulfil(future: Future[R], function: Callable[[], R]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
