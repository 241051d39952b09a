"""Reaching a rank that waits for its GPU.

An NCCL kernel whose peer has failed spins until its own process aborts it, and meanwhile that process's main thread is
stuck in `loss.item()` or in a launch. So another thread listens for failures.
"""

import threading
from collections.abc import Callable
from contextlib import suppress

from torch.distributed.distributed_c10d import Store

POLL_SECONDS = 1.0


class Alarm:
    """Calls `on_alarm` with the reason, in its own thread, once any rank has sounded it.

    The store may outlive a restart of the job, so `attempt` must be a name that only the live ranks share.
    """

    def __init__(self, store: Store, attempt: str, on_alarm: Callable[[str], object]) -> None:
        self._key = f"shardir/{attempt}/alarm"
        # A store's client serves one thread at a time, and torch blocks in it while it sets up a group.
        self._store = store.clone()  # pyright: ignore[reportAttributeAccessIssue]
        self._on_alarm = on_alarm
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="shardir-alarm", daemon=True)
        self._thread.start()

    def sound(self, reason: str) -> None:
        """Tells every rank about a failure. If several ranks do, the first reason is kept."""
        with suppress(RuntimeError):  # the store's host has gone
            self._store.compare_set(self._key, "", reason.encode(errors="replace").decode())

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(POLL_SECONDS)

    def _listen(self) -> None:
        with suppress(RuntimeError):
            while not self._stopped.wait(POLL_SECONDS):
                if self._store.check([self._key]):
                    self._on_alarm(self._store.get(self._key).decode())
                    return
