"""Keeping Ctrl-C out of the middle of a simulated step."""

import logging
import signal
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

HELD = (signal.SIGINT, signal.SIGTERM)
"""The signals to hold back. SIGTERM's handler often saves a checkpoint, which must not see half a step."""

logger = logging.getLogger("shardir")


@contextmanager
def signals_held() -> Generator[None]:
    """Runs Python's handlers of the `HELD` signals after the block. A signal that comes twice is handled at once."""
    holds = [_Hold(number, handler) for number, handler in _handlers().items()]
    try:
        for hold in holds:
            signal.signal(hold.number, hold)
        yield
    finally:
        for hold in reversed(holds):  # SIGINT's handler, which raises, comes back last
            signal.signal(hold.number, hold.handler)
        for hold in reversed(holds):
            if hold.is_pending:
                hold.handler(hold.number, None)


def _handlers() -> dict[int, Handler]:
    """Those that no outer block holds. Python runs handlers only in the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    handlers = {number: signal.getsignal(number) for number in HELD}
    return {n: handler for n, handler in handlers.items() if callable(handler) and not isinstance(handler, _Hold)}


class _Hold:
    """Takes the place of a signal's handler."""

    def __init__(self, number: int, handler: Handler) -> None:
        self.number, self.handler = number, handler
        self.is_pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = not self.is_pending
        if self.is_pending:
            logger.warning("shardir: finishing the step first; interrupt again to stop now, with it partly applied")
        else:
            self.handler(number, frame)
