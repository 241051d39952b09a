"""The workers' lives: noticing that one has died, and ending them all."""

import logging
import os
import pickle
import select
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from shardir.comm.groups import PeerError
from shardir.comm.workers import serving
from shardir.comm.workers.channel import HANG_UP
from shardir.comm.workers.spawning import Worker
from shardir.comm.workers.wire import Command, Mode

_TICK_SECONDS = 0.2
_PATIENCE_SECONDS = 2.0
_STOPPED = (
    "the workers have been stopped, and the shards that they held have gone with them; save a "
    "model, or copy its weights, before that"
)

logger = logging.getLogger("shardir")


class Roster:
    """Watches the workers from a thread, since the script may be stuck in a collective.

    The shards of a worker that dies are lost, so then all the others are ended too.
    """

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self.lost = threading.Event()
        self.end: str | None = None
        """Why the workers have gone, once they have."""
        self._pid = os.getpid()
        self._ending = threading.Lock()

    def watch(self, on_tick: Callable[[], None], on_loss: Callable[[str], None]) -> None:
        """Starts the thread. It calls `on_tick` a few times a second, and `on_loss` with a reason."""
        self._on_loss = on_loss
        self._thread = threading.Thread(target=self._watch, args=(on_tick,), daemon=True)
        self._thread.start()

    @property
    def is_ours(self) -> bool:
        """Whether this is the script's own process, and no forked child of it."""
        return os.getpid() == self._pid

    def require_running(self) -> None:
        if self.end is not None:
            raise PeerError(self.end)
        if not self.is_ours:
            raise PeerError(
                "a forked process, such as a loader's, cannot read a tensor whose shards are on "
                "the workers; give it the tensor's full_tensor()"
            )

    def require_intact(self) -> None:
        """Raises if a worker has died, after which even the script's own shards may be wrong."""
        if self.lost.is_set():
            self.require_running()

    def give_up(self, symptom: str) -> None:
        """Does `lose` for an error that a death may soon explain better."""
        self._find_loss(_PATIENCE_SECONDS / 2)
        self.lose(symptom)

    def lose(self, cause: str) -> None:
        """Ends all workers at once, unless they have gone already."""
        with self._ending:
            if self.end is not None:
                return
            self.end = f"{cause}. The sharded state is lost, so build the model again, and load a checkpoint"
            self.lost.set()
        logger.error("shardir: %s", cause)
        self._end_processes(patience=0)
        self._on_loss(cause)

    def stop(self, status: int) -> None:
        """Has the workers exit with `status`, and waits for those of this node."""
        with self._ending:
            was_running = self.end is None
            self.end = self.end or _STOPPED
        if was_running:
            function = pickle.dumps(partial(serving.finish, status))
            for worker in self.workers:
                with suppress(OSError):
                    worker.channel.send(pickle.dumps(tuple(Command(Mode.READS, function))))
        self._end_processes(_PATIENCE_SECONDS if was_running else 0)
        self._thread.join()
        for worker in self.workers:
            for own in worker.sockets:
                own.close()

    def _find_loss(self, seconds: float) -> None:
        """Calls `lose` if one of a worker's sockets has closed, or does within that time."""
        owners = {own.fileno(): worker for worker in self.workers for own in worker.sockets}
        poll = select.poll()
        for descriptor in owners:
            poll.register(descriptor, HANG_UP)
        events = poll.poll(1000 * seconds)
        if events and self.end is None:
            self.lose(owners[events[0][0]].fate())

    def _end_processes(self, patience: float) -> None:
        for worker in self.workers:
            if patience:
                worker.channel.wait(patience)  # a hang-up would make it exit as after a crash
            worker.channel.hang_up()
        for process in (worker.process for worker in self.workers if worker.process):
            process.kill()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_PATIENCE_SECONDS)

    def _watch(self, on_tick: Callable[[], None]) -> None:
        while self.end is None:
            self._find_loss(_TICK_SECONDS)
            with suppress(PeerError):
                on_tick()
