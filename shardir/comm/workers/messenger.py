"""The script's sending of commands, and its reading of the replies."""

from __future__ import annotations

import pickle
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from shardir.comm.groups import NativeGroup, PeerError
from shardir.comm.interrupts import signals_held
from shardir.comm.workers import held, serving
from shardir.comm.workers.failures import Reply
from shardir.comm.workers.roster import Roster
from shardir.comm.workers.spawning import Worker
from shardir.comm.workers.wire import Command, CommandPickler, Mode, load_reply
from shardir.interop.private.settings import Settings
from shardir.interop.private.tensor_meta import Meta

DEFAULT_TIMEOUT = torch.distributed.default_pg_timeout.total_seconds()

_BURST_SECONDS = 50e-6
"""For each worker, how soon after the last send a small command may wait for the next."""
_SMALL_BYTES = 1024
"""A command below this size names few tensors, and so is little work."""


class Messenger:
    """Owns the channels. A message that fails ends the workers, since the next would be misread."""

    def __init__(
        self, roster: Roster, handle_for: Callable[[held.Key, Meta, bool], object]
    ) -> None:
        """`handle_for` is that of `load_reply`."""
        self.dropped: deque[held.Key] = deque()
        """The keys of the handles that have gone. The garbage collector adds them at any time."""
        self.gpus: tuple[torch.device, NativeGroup] | None = None
        """The script's GPU and the group of all, once tensors can travel that way."""
        self.lock = threading.RLock()
        self._roster = roster
        self._workers = roster.workers
        self._handle_for = handle_for
        self._flushed_at = 0.0
        self._settings: Settings | None = None

    @contextmanager
    def talking(self) -> Generator[None]:
        """Surrounds each exchange, so that neither another thread nor a signal cuts into it."""
        self._roster.require_running()
        with signals_held(), self.lock:
            try:
                self._queue_drops()
                yield
            except Exception:
                self._roster.require_intact()
                raise
            except BaseException as error:  # a second Ctrl-C
                self._roster.lose(f"a {type(error).__name__} has stopped the workers in mid-step")
                raise

    def post(
        self,
        function: Callable[[int], Any],
        mode: Mode,
        number: int | None = None,
        to: Worker | None = None,
    ) -> None:
        """Sends a command to one worker, or by default to all."""
        if (settings := Settings.now()) != self._settings:
            self._settings = settings
            self.queue(partial(_apply, settings))
        size = self.queue(function, to, mode, number)
        is_in_burst = time.monotonic() - self._flushed_at < _BURST_SECONDS * len(self._workers)
        if mode >= Mode.ANSWERS or size >= _SMALL_BYTES or not is_in_burst:
            self._flush([to] if to else self._workers)

    def queue(
        self,
        function: Callable[[int], Any],
        to: Worker | None = None,
        mode: Mode = Mode.READS,
        number: int | None = None,
    ) -> int:
        """Has a command go out with the next that is sent, and returns its size.

        One that holds tensors on the GPU goes at once, and those follow it.
        """
        workers = [to] if to else self._workers
        pickler = CommandPickler(attach=self.gpus is not None)
        pickled = pickler.dumps(function)
        tensors = [self._dense(tensor) for tensor in pickler.attached]
        shapes = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        message = pickle.dumps(tuple(Command(int(mode), pickled, number, shapes, to is None)))
        with self._losing_on_error():
            for worker in workers:
                worker.channel.queue(message)
            if tensors:
                self._flush(workers)
                self._send_by_gpu(tensors, to)
        return len(message)

    def have_all_replied(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        return all(worker.channel.wait(deadline - time.monotonic()) for worker in self._workers)

    def replies(
        self, timeout: float = DEFAULT_TIMEOUT, of: Worker | None = None
    ) -> dict[int, Reply]:
        """Waits for the reply of one worker, or by default of each. Returns them by rank."""
        deadline = time.monotonic() + timeout
        replies = {}
        for worker in [of] if of else self._workers:
            if not worker.channel.wait(deadline - time.monotonic()):
                self._roster.lose(f"{worker} has not answered within the timeout")
            with self._losing_on_error():
                replies[worker.rank] = load_reply(worker.channel.receive(), self._handle_for)
        return replies

    def flush_if_idle(self) -> None:
        """Frees the workers' memory while the script does not use them, as between two cells."""
        if self.lock.acquire(blocking=False):
            try:
                if not self._roster.end and all(each.channel.has_room() for each in self._workers):
                    self._queue_drops()
                    self._flush(self._workers)
            finally:
                self.lock.release()

    def _flush(self, workers: Sequence[Worker]) -> None:
        with self._losing_on_error():
            for worker in workers:
                worker.channel.flush()
        self._flushed_at = time.monotonic()

    def _dense(self, tensor: torch.Tensor) -> torch.Tensor:
        assert self.gpus
        return tensor.detach().resolve_conj().resolve_neg().to(self.gpus[0]).contiguous()

    def _send_by_gpu(self, tensors: Sequence[torch.Tensor], to: Worker | None) -> None:
        assert self.gpus
        _, group = self.gpus
        for tensor in tensors:
            if to:
                group.send(tensor, to.rank)
            else:
                group.broadcast(tensor, 0)()
        group.flush()

    def _queue_drops(self) -> None:
        by_rank = defaultdict[int, list[held.Key]](list)
        while self.dropped:
            key = self.dropped.popleft()
            by_rank[max(-key[0], 0)].append(key)
        for rank, keys in by_rank.items():
            self.queue(partial(serving.drop, keys), self._workers[rank - 1] if rank else None)

    @contextmanager
    def _losing_on_error(self) -> Generator[None]:
        try:
            yield
        except Exception as error:
            self._roster.give_up(f"a message between the script and its workers failed: {error!r}")
            raise PeerError(self._roster.end or "") from None


def _apply(settings: Settings, rank: int) -> None:
    settings.apply()
