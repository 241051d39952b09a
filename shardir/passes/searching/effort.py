"""The time that a running search has left, and the line that shows how far it has come."""

from __future__ import annotations

import math
import time
from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar

from shardir.passes.remarks import muted
from shardir.support.progress import Progress

DEFAULT_TIME_LIMIT = 30.0

_innermost: ContextVar[Effort | None] = ContextVar("effort", default=None)


class OutOfTime(BaseException):
    """Leaves a candidate half tried. It is no failure, so no `except Exception` may take it."""


class Outrun(BaseException):
    """Leaves a candidate in the same way, since its step would take `seconds` or more."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Effort:
    """One running search. It may be part of another, as a plan's is of that for a mesh."""

    def __init__(self, progress: Progress, seconds: float) -> None:
        self.outer = _innermost.get()
        self.is_cut_short = False
        """Whether a time limit has changed the course of this search, or of one inside it."""
        self.best_seconds = math.inf
        """The step time of the best answer so far, if searches inside should give way to it."""
        self._progress = progress
        self._name = progress.doing
        self._deadline = time.monotonic() + seconds
        if self.outer:
            self._deadline = min(self._deadline, self.outer._deadline)

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def must_hurry(self, needed: float = 0.0) -> bool:
        """Returns whether the time is up, or is too short for the `needed` seconds.

        Ask only where the search then leaves something out.
        """
        if self.seconds_left > needed:
            return False
        self.cut_short()
        return True

    def cut_short(self) -> None:
        """Notes that the search has left something out for lack of time."""
        self.is_cut_short = True
        if self.outer:
            self.outer.cut_short()

    def begin(self, candidate: str) -> None:
        """Shows what is tried next."""
        self._progress.doing = f"{self._name}: {candidate}"

    def require_chance(self, seconds: float) -> None:
        """Raises `Outrun` if a step of at least so many seconds is no use to the outer search."""
        if self.outer and seconds >= self.outer.best_seconds:
            raise Outrun(seconds)


def give_up_if_late() -> None:
    """Raises `OutOfTime` if this is work for a search that has an answer and no time left."""
    effort = _innermost.get()
    while effort:
        if effort.best_seconds < math.inf and effort.must_hurry():
            raise OutOfTime
        effort = effort.outer


@contextmanager
def searching(name: str, seconds: float) -> Generator[Effort]:
    """Runs a search in the block, without the remarks of its trial compiles."""
    with Progress(name) as progress, muted():
        effort = Effort(progress, seconds)
        token = _innermost.set(effort)
        try:
            yield effort
        finally:
            _innermost.reset(token)
