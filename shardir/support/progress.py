"""Reporting what a long compile is doing, so that it does not look like a hang."""

import _thread
import os
import sys
import threading
import time
from contextvars import ContextVar
from types import TracebackType
from typing import Self

QUIET_SECONDS = 10.0
"""A compile that ends sooner prints nothing."""

_CLEAR_LINE = "\r\x1b[K"

_innermost: ContextVar["Progress | None"] = ContextVar("progress", default=None)


class Progress:
    """A context that prints `doing` and the elapsed time on rank 0's standard error.

    One inside another adds its words to that one's line. `SHARDIR_PROGRESS=0` turns it off.
    """

    def __init__(self, doing: str) -> None:
        self.doing = doing
        self._outer = _innermost.get()
        self._inner: Progress | None = None
        self._done = threading.Event()
        self._showing = threading.Lock()

    def __enter__(self) -> Self:
        is_on = os.environ.get("RANK", "0") == "0" and os.environ.get("SHARDIR_PROGRESS") != "0"
        try:
            _innermost.set(self)
            if self._outer:
                self._outer._inner = self
            elif is_on:
                # `Thread.start` waits on a lock, which Ctrl-C at that moment would leave broken.
                _thread.start_new_thread(self._show, ())
        except BaseException:  # after Ctrl-C here, the thread would print for ever
            self.__exit__(None, None, None)
            raise
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        _innermost.set(self._outer)
        if self._outer:
            self._outer._inner = None
        self._done.set()
        with self._showing:  # the line is cleared before the caller prints anything
            pass

    def __str__(self) -> str:
        inner = self._inner
        return f"{self.doing}; {inner}" if inner else self.doing

    def _show(self) -> None:
        start = time.monotonic()
        if self._done.wait(QUIET_SECONDS):
            return
        with self._showing:
            is_terminal = sys.stderr.isatty()
            while not self._done.is_set():
                line = f"shardir: {self} ({time.monotonic() - start:.0f} s)"
                _write(_CLEAR_LINE + line if is_terminal else line + "\n")
                self._done.wait(1.0 if is_terminal else QUIET_SECONDS)
            if is_terminal:
                _write(_CLEAR_LINE)


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
