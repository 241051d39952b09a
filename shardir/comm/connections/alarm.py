"""Reaching a rank that waits for its GPU.

An NCCL kernel whose peer has failed spins until its own process aborts it, and meanwhile that
process's main thread is stuck in `loss.item()` or in a launch. So another thread listens for
failures.
"""

from collections.abc import Callable
from contextlib import suppress

from torch.distributed.distributed_c10d import Store

from shardir.comm.connections.polling import Poller

POLL_SECONDS = 1.0
_KEY = "alarm"


class Alarm:
    """A signal of failure that any rank can sound through the process group's store.

    From then on, every rank calls `on_alarm` with the reason, again and again, in another thread.
    """

    def __init__(self, store: Store, attempt: str, on_alarm: Callable[[str], object]) -> None:
        self._on_alarm = on_alarm
        self._poller = Poller(store, attempt, POLL_SECONDS, self._listen)

    def sound(self, reason: str) -> None:
        """Tells every rank about a failure. If several ranks do, the first reason is kept."""
        with suppress(RuntimeError):  # the store's host has gone
            valid_text = reason.encode(errors="replace").decode()
            self._poller.store.compare_set(_KEY, "", valid_text)

    def stop(self) -> None:
        self._poller.stop()

    def _listen(self) -> None:
        if self._poller.store.check([_KEY]):
            self._on_alarm(self._poller.store.get(_KEY).decode())
