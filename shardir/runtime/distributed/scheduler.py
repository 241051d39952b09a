"""Threads that take turns in a fixed order, and meet."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from shardir.errors import ShardirError

T = TypeVar("T")

_SHOWN = 8


class _Cancelled(BaseException):
    """Unwinds a rank once the run has failed."""


class Scheduler:
    """Runs a function for each rank. Only the thread whose turn it is touches this object, so it needs no lock."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._reset()

    def _reset(self) -> None:
        self._gates: list[threading.Semaphore] = []
        self._ready = deque(range(self._count))
        self._waiting: dict[int, tuple[tuple[int, ...], str]] = {}
        self._offers: dict[tuple[tuple[int, ...], str], dict[int, Any]] = {}
        self._error: BaseException | None = None

    def run(self, function: Callable[[int], T]) -> list[T]:
        """Raises the first exception of any rank, after every thread has ended."""
        self._gates, results = [threading.Semaphore(0) for _ in range(self._count)], dict[int, T]()
        arguments = [(rank, function, results) for rank in range(self._count)]
        threads = [threading.Thread(target=self._live, args=args, daemon=True) for args in arguments]
        for thread in threads:
            thread.start()
        self._pass_on()
        while alive := [thread for thread in threads if thread.is_alive()]:
            try:
                for thread in alive:
                    thread.join()
            except BaseException as interrupt:
                if self._error is not None:
                    raise
                self._error = interrupt
        error = self._error
        self._reset()
        if error is not None:
            raise error
        return [results[rank] for rank in range(self._count)]

    def meet(self, rank: int, ranks: tuple[int, ...], what: str, offer: T, act: Callable[[list[T]], object]) -> None:
        """Blocks until all of `ranks` have come for the same thing. The last calls `act` on their offers, in order."""
        if not self._gates:
            raise ShardirError("a simulated rank can communicate only inside World.run")
        offers = self._offers.setdefault((ranks, what), {})
        offers[rank] = offer
        if len(offers) < len(ranks):
            self._waiting[rank] = (ranks, what)
            self._pass_on()
            self._take_turn(rank)
            return
        del self._offers[ranks, what]
        act([offers[peer] for peer in ranks])
        self._ready.extend(peer for peer in ranks if self._waiting.pop(peer, None))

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
            self._pass_on()

    def _take_turn(self, rank: int) -> None:
        self._gates[rank].acquire()
        if self._error is not None:
            raise _Cancelled

    def _pass_on(self) -> None:
        if self._waiting and not self._ready:
            self._error = self._error or self._deadlock()
            self._ready.extend(self._waiting)
            self._waiting.clear()
        if self._ready:
            self._gates[self._ready.popleft()].release()

    def _deadlock(self) -> ShardirError:
        lines = [
            f"rank {rank} waits for ranks {[r for r in ranks if r not in self._offers[ranks, what]][:_SHOWN]} in {what}"
            for rank, (ranks, what) in sorted(self._waiting.items())[:_SHOWN]
        ]
        return ShardirError("the ranks deadlock: " + "; ".join(lines))
