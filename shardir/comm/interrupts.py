"""Keeping signal handlers out of the middle of an update, within one process.

`in_step/signals.py` also has several processes run their handlers between the same two steps.
"""

import logging
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

FOR_THE_JOB = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
"""The signals by which users and schedulers stop a job.

Their handlers often save, and must not see half a step.
"""

logger = logging.getLogger("shardir")


class StandIn:
    """Takes the place of a signal's handler, and calls it later."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler


@contextmanager
def signals_held() -> Generator[None]:
    """Postpones the handlers of signals that come during the block until its end.

    A second Ctrl-C is handled at once.
    """
    holds = {number: _Hold(handler) for number, handler in handlers_of(FOR_THE_JOB).items()}
    try:
        for number, hold in holds.items():
            signal.signal(number, hold)
        yield
    finally:
        # SIGINT's handler raises, which would cut these loops short. So it comes last in both.
        for number, hold in reversed(holds.items()):
            signal.signal(number, hold.handler)
        for number, hold in reversed(holds.items()):
            if hold.is_pending:
                hold.handler(number, None)


def handlers_of(numbers: Iterable[int]) -> dict[int, Handler]:
    """Returns those signals' handlers that are written in Python and have no stand-in yet.

    Other threads than the main one get none, since they can neither set nor run a handler.
    """
    if not is_main_thread():
        return {}
    handlers = {number: signal.getsignal(number) for number in numbers}
    return {
        number: handler
        for number, handler in handlers.items()
        if callable(handler) and not isinstance(handler, StandIn)
    }


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _Hold(StandIn):
    """Notes that its signal has come, for `signals_held`."""

    is_pending = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.is_pending:
            self.is_pending = False
            self.handler(number, frame)
            return
        self.is_pending = True
        if number == signal.SIGINT:
            logger.warning(
                "shardir: finishing the step first; interrupt again to stop now, with it partly "
                "applied"
            )
