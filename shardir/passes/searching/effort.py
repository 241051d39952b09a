"""The time that a running search has left, and the line that shows how far it has come."""

from __future__ import annotations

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


class Effort:
    """One running search. It may be part of another, as a plan's is of that for a mesh."""

    def __init__(self, progress: Progress, seconds: float) -> None:
        self.outer = _innermost.get()
        self.is_cut_short = False
        """Whether a time limit has changed the course of this search, or of one inside it."""
        self.has_answer = False
        """Set this to have `OutOfTime` end the searches inside, once the time is up."""
        self._progress = progress
        self._name = progress.doing
        self._deadline = time.monotonic() + seconds
        if self.outer:
            self._deadline = min(self._deadline, self.outer._deadline)

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.0)

    def must_hurry(self) -> bool:
        """Returns whether the time is up. Ask only where the search then leaves something out."""
        if self.seconds_left:
            return False
        self.cut_short()
        return True

    def cut_short(self) -> None:
        """Notes that the search has left something out for lack of time."""
        self.is_cut_short = True
        if self.outer:
            self.outer.cut_short()

    def begin(self, candidate: str) -> None:
        """Shows what is tried next. Raises `OutOfTime` if an outer search no longer wants it."""
        self._progress.doing = f"{self._name}: {candidate}"
        outer = self.outer
        while outer:
            if outer.has_answer and outer.must_hurry():
                raise OutOfTime
            outer = outer.outer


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
