"""Listening to the other ranks from a thread, since the main one may be stuck."""

import threading
from collections.abc import Callable
from contextlib import suppress

from torch.distributed.distributed_c10d import PrefixStore, Store


class Poller:
    """A thread that calls `check` at intervals, until it is stopped or the store's host has gone.

    The store may outlive a restart of the job, so `attempt` must be a name that only the live ranks
    share.
    """

    def __init__(
        self, store: Store, attempt: str, seconds: float, check: Callable[[], object]
    ) -> None:
        # A store's client serves one thread at a time, and torch blocks in it while it sets up a
        # group.
        client = store.clone()  # pyright: ignore[reportAttributeAccessIssue]
        self.store = PrefixStore(f"shardir/{attempt}", client)
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._poll, args=(seconds, check), name="shardir-poller", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(1.0)

    def _poll(self, seconds: float, check: Callable[[], object]) -> None:
        with suppress(RuntimeError):
            while not self._stopped.wait(seconds):
                check()
