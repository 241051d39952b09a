"""Reporting what a long compile is doing, so that it does not look like a hang."""

import os
import sys
import threading
import time
from types import TracebackType
from typing import Self

from shardir.comm.interrupts import signals_held

QUIET_SECONDS = 10.0
"""A compile that ends sooner prints nothing."""

_CLEAR_LINE = "\r\x1b[K"


class Progress:
    """A context that prints `doing` and the elapsed time on rank 0's standard error.

    `SHARDIR_PROGRESS=0` turns it off.
    """

    def __init__(self, doing: str) -> None:
        self.doing = doing
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._show, daemon=True)

    def __enter__(self) -> Self:
        if os.environ.get("RANK", "0") == "0" and os.environ.get("SHARDIR_PROGRESS") != "0":
            try:
                with signals_held():
                    self._thread.start()
            except BaseException:  # after Ctrl-C here, the thread would print for ever
                self.__exit__(None, None, None)
                raise
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

    def _show(self) -> None:
        start = time.monotonic()
        is_terminal = sys.stderr.isatty()
        if self._done.wait(QUIET_SECONDS):
            return
        while not self._done.is_set():
            line = f"shardir: {self.doing} ({time.monotonic() - start:.0f} s)"
            _write(_CLEAR_LINE + line if is_terminal else line + "\n")
            self._done.wait(1.0 if is_terminal else QUIET_SECONDS)
        if is_terminal:
            _write(_CLEAR_LINE)


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
