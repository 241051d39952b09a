"""The script's side of its workers: it has them call functions, and deals with their failures."""

from __future__ import annotations

import os
import pickle
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch

from shardir.comm.groups import UNKNOWN_COUNT, PeerError
from shardir.comm.interrupts import signals_held
from shardir.comm.workers import held, serving
from shardir.comm.workers.failures import Failure, Reply, first_cause, leave_groups_usable
from shardir.comm.workers.handles import RemoteTensor, Spread
from shardir.comm.workers.peers import LOOPBACK, Peers, host_store
from shardir.comm.workers.roster import Roster
from shardir.comm.workers.spawning import ON_LOOPBACK, Worker
from shardir.comm.workers.wire import Command, CommandPickler, Mode, load_reply
from shardir.interop.private.custom_ops import definition_of, install
from shardir.interop.private.settings import Settings

T = TypeVar("T")

Function = Callable[[int], T]
"""Is called with a rank, in that rank's process."""

DEFAULT_TIMEOUT = torch.distributed.default_pg_timeout.total_seconds()


class Crew:
    """The script, which is rank 0, and its workers. All of the script's worlds share one.

    Each worker runs its commands in order, so the script need wait only for those that communicate
    or that answer. Any thread may call the methods. Signals wait until a method has ended.
    """

    def __init__(self, workers: Sequence[Worker], has_gpus: bool, address: str | None) -> None:
        """`address` is where other nodes reach this one, or None if there are none."""
        self.size = len(workers) + 1
        self.device = torch.device("cuda", 0) if has_gpus else torch.device("cpu")
        self.dropped: deque[held.Key] = deque()
        """The keys of the handles that have gone. The garbage collector adds them at any time."""
        self.failures = 0
        self.spoilt_by: list[str] = []
        """The failures after which the ranks' values no longer fit together."""
        self._workers = workers
        self._address = address
        self._lock = threading.RLock()
        self._numbers = count()
        self._peers: Peers | None = None
        self._settings: Settings | None = None
        self._ops: dict[str, bytes] = {}
        self._roster = Roster(workers, self._drop_if_idle, self._abort)
        self.require_running = self._roster.require_running
        self._roster.start()

    @property
    def is_running(self) -> bool:
        return self._roster.end is None and self._roster.is_ours

    @property
    def is_connected(self) -> bool:
        return self._peers is not None

    @property
    def is_ours(self) -> bool:
        return self._roster.is_ours

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._workers if worker.process]

    def require_intact(self) -> None:
        """Raises if a worker has died, after which even the script's own shards may be wrong."""
        if self._roster.lost.is_set():
            self.require_running()

    def connect(self) -> Peers:
        """Returns the script's process groups, which the first call makes."""
        if self._peers is None:
            self.gather(serving.nothing)  # The workers have finished their imports.
            with self._talking():
                self._connect()
        assert self._peers
        return self._peers

    def map(
        self, function: Function[Sequence[T]], mode: Mode, timeout: float = DEFAULT_TIMEOUT
    ) -> list[Spread[T]]:
        """Calls a function on all ranks. Returns a handle for each position of its results."""
        with self._talking():
            number = next(self._numbers)
            try:
                if mode == Mode.COMMUNICATES:
                    own = self._together(function, number, timeout)[0].value
                else:
                    own = self._without_waiting(function, number, mode)
            except Exception:
                if self.is_running:  # the workers that have not failed hold results
                    self._post(self._workers, partial(serving.drop_results, number), Mode.READS)
                raise
            return [Spread(self, (number, index), item) for index, item in enumerate(own)]

    def for_each(self, function: Function[object]) -> None:
        """Calls a function that writes in place on all ranks."""
        with self._talking():
            self._without_waiting(function, None, Mode.WRITES)

    def gather(self, function: Function[T], timeout: float = DEFAULT_TIMEOUT) -> list[T]:
        """Calls a function that may communicate on all ranks, and returns each one's result."""
        with self._talking():
            return [reply.value for reply in self._together(function, None, timeout).values()]

    def scatter(self, values: Mapping[int, T]) -> Spread[T]:
        """Gives each worker its own value."""
        with self._talking():
            spread = Spread(self, (next(self._numbers), 0), values[0])
            for worker in self._workers:
                spread[worker.rank] = values[worker.rank]
            return spread

    def tell(self, rank: int, function: Function[object]) -> None:
        """Has one worker call a function, at the latest before the next that all ranks call."""
        with self._talking():
            self._post([self._workers[rank - 1]], function, Mode.READS, queue=True)

    def ask(self, rank: int, function: Function[T]) -> T:
        """Has one worker call a function, and returns its result."""
        with self._talking():
            worker = self._workers[rank - 1]
            self._post([worker], function, Mode.ANSWERS)
            replies = {rank: self._reply_of(worker, time.monotonic() + DEFAULT_TIMEOUT)}
            if error := self._error_among(replies):
                raise error
            return replies[rank].value

    def share_ops(self, names: Iterable[str]) -> None:
        """Has the workers know these ops as the script does now. Torch's own need nothing."""
        for name in names:
            if not name.startswith("aten.") and (now := definition_of(name)) != self._ops.get(name):
                self.gather(partial(_install, name, now))
                self._ops[name] = now

    def stop(self, status: int = 0) -> None:
        """Ends the workers. The shards that they hold are lost."""
        if self._roster.is_ours:
            with self._lock, signals_held():
                self._roster.stop(status)
                peers, self._peers = self._peers, None
                if peers:
                    peers.close()

    @staticmethod
    def as_rank_0(function: Function[T]) -> T:
        """Does the script's own share of a command."""
        return function(0)

    @contextmanager
    def _talking(self) -> Generator[None]:
        """Surrounds all use of the channels, and first sends what the workers have yet to hear."""
        self.require_running()
        with signals_held(), self._lock:
            try:
                self._send_drops()
                yield
            except Exception:
                self.require_intact()
                raise
            except BaseException as error:  # a second Ctrl-C has cut the exchange short
                self._roster.lose(f"a {type(error).__name__} has stopped the workers in mid-step")
                raise

    def _connect(self) -> None:
        store = host_store(self._address)
        variables = {} if self._address else ON_LOOPBACK
        place = (self._address or LOOPBACK, store.port)
        function = partial(serving.connect, place, self.size, self.device.type == "cuda", variables)
        self._post(self._workers, function, Mode.ANSWERS)
        os.environ.update(variables)
        try:
            self._peers = Peers(store, 0, self.size, self.device, self._roster.lost)
            replies = self._replies()
            if error := self._error_among(replies):
                raise error
        except Exception as error:
            self._roster.find_loss(1.0)
            self._roster.lose(f"the workers could not connect: {error}")
            raise

    def _without_waiting(self, function: Function[T], number: int | None, mode: Mode) -> T:
        self._post(self._workers, function, mode, number)
        try:
            return self.as_rank_0(function)
        except Exception as error:
            # The workers have most likely failed alike, which must not be raised a second time.
            self._post(self._workers, serving.nothing, Mode.ANSWERS)
            replies = self._replies().values()
            own = Failure.of(error)
            are_alike = all(each.failure and each.failure[:2] == own[:2] for each in replies)
            has_written = mode == Mode.WRITES or any(
                x.failure and x.failure.spoils for x in replies
            )
            self.failures += 1
            if has_written and not are_alike:
                self.spoilt_by.append(f"rank 0 raised {own.kind} while the workers wrote")
            raise

    def _together(
        self, function: Function[Any], number: int | None, timeout: float
    ) -> dict[int, Reply]:
        """Returns every rank's reply, or raises the error that has caused the others."""
        self._post(self._workers, function, Mode.COMMUNICATES, number)
        own, own_error = self._call_here(function)
        if own.failure and not self._have_all_replied(0 if own.failure.is_echo else None):
            self._abort(f"rank 0 raised {own.failure.kind}: {own.failure.message}")
        replies = {0: own} | self._replies(timeout)
        if (error := self._error_among(replies, own_error)) is None:
            return replies
        # This question also keeps a worker that has failed from aborting its groups, if it is in time.
        self._post(self._workers, serving.has_aborted, Mode.ANSWERS)
        has_aborted = any(reply.value for reply in self._replies().values())
        if self._peers and (
            has_aborted or self._peers.links.is_aborted or not leave_groups_usable(replies)
        ):
            self._mend_groups(str(error))
        raise error

    def _call_here(self, function: Function[Any]) -> tuple[Reply, Exception | None]:
        peers = self._peers
        if peers is None:
            return Reply(self.as_rank_0(function)), None
        peers.links.activity.reset()
        try:
            value = self.as_rank_0(function)
            peers.flush()
        except Exception as error:
            failure = Failure.of(error)
            started = UNKNOWN_COUNT if failure.is_echo else peers.links.activity.comparable_count()
            return Reply(None, failure, started), error
        return Reply(value, None, peers.links.activity.comparable_count()), None

    def _have_all_replied(self, seconds: float | None) -> bool:
        patience = self.connect().links.patience if seconds is None else seconds
        deadline = time.monotonic() + patience
        return all(worker.channel.wait(deadline - time.monotonic()) for worker in self._workers)

    def _error_among(
        self, replies: Mapping[int, Reply], own_error: Exception | None = None
    ) -> Exception | None:
        """Takes note of the failures in some replies, and returns the error to raise for them."""
        if (cause := first_cause(replies)) is None:
            return None
        self.failures += 1
        rank, failure = cause
        error = failure.as_error(str(self._workers[rank - 1])) if rank else own_error
        if any(reply.failure and reply.failure.spoils for reply in replies.values()):
            self.spoilt_by.append(str(error))
        return error

    def _mend_groups(self, cause: str) -> None:
        """Connects gloo's groups anew. After an abort of NCCL, the GPUs' values mean nothing."""
        peers = self.connect()
        if peers.links.uses_nccl:
            return self._roster.lose(cause)
        self._post(self._workers, serving.reconnect, Mode.ANSWERS)
        try:
            peers.reconnect()
            if error := self._error_among(self._replies()):
                raise error
        except Exception as error:
            self._roster.find_loss(1.0)
            self._roster.lose(f"{cause}, and the ranks could not connect again: {error}")

    def _abort(self, reason: str) -> None:
        if peers := self._peers:
            peers.links.abort(reason)

    def _post(
        self,
        workers: Sequence[Worker],
        function: Function[Any],
        mode: Mode,
        number: int | None = None,
        queue: bool = False,
    ) -> None:
        """Sends a command to one worker or to all, and then the GPU's tensors that it holds."""
        if not queue and (settings := Settings.now()) != self._settings:
            self._settings = settings
            self._post(self._workers, partial(_apply, settings), Mode.READS, queue=True)
        pickler = CommandPickler(attach=self.device.type == "cuda")
        pickled = pickler.dumps(function)
        tensors = [_dense_on(self.device, tensor) for tensor in pickler.attached]
        shapes = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        is_broadcast = workers is self._workers
        message = pickle.dumps(tuple(Command(int(mode), pickled, number, shapes, is_broadcast)))
        with self._losing_on_error():
            for worker in workers:
                worker.channel.queue(message)
                if tensors or not queue:
                    worker.channel.flush()
            for tensor in tensors:
                group = self.connect().everyone
                if is_broadcast:
                    group.broadcast(tensor, 0)()
                else:
                    group.send(tensor, workers[0].rank)
                    group.flush()

    def _replies(self, timeout: float = DEFAULT_TIMEOUT) -> dict[int, Reply]:
        deadline = time.monotonic() + timeout
        return {worker.rank: self._reply_of(worker, deadline) for worker in self._workers}

    def _reply_of(self, worker: Worker, deadline: float) -> Reply:
        if not worker.channel.wait(deadline - time.monotonic()):
            self._roster.lose(f"{worker} has not answered within the timeout")
        with self._losing_on_error():
            return load_reply(worker.channel.receive(), partial(RemoteTensor.of, self))

    @contextmanager
    def _losing_on_error(self) -> Generator[None]:
        """Ends the workers if a message fails, since the two ends no longer agree on the next."""
        try:
            yield
        except Exception as error:
            self._roster.find_loss(1.0)
            self._roster.lose(f"a message between the script and its workers failed: {error!r}")
            raise PeerError(self._roster.end or "") from None

    def _send_drops(self) -> None:
        if not self.dropped:
            return
        by_rank = defaultdict[int, list[held.Key]](list)
        while self.dropped:
            key = self.dropped.popleft()
            by_rank[max(-key[0], 0)].append(key)
        for rank, keys in by_rank.items():
            workers = [self._workers[rank - 1]] if rank else self._workers
            self._post(workers, partial(serving.drop, keys), Mode.READS, queue=True)

    def _drop_if_idle(self) -> None:
        """Frees the workers' memory while the script does not use them, as between two cells."""
        if self._lock.acquire(blocking=False):
            try:
                if all(worker.channel.has_room() for worker in self._workers) and self.is_running:
                    self._send_drops()
                    with self._losing_on_error():
                        for worker in self._workers:
                            worker.channel.flush()
            finally:
                self._lock.release()


def _dense_on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_conj().resolve_neg().to(device).contiguous()


def _apply(settings: Settings, rank: int) -> None:
    settings.apply()


def _install(name: str, definition: bytes, rank: int) -> None:
    if rank:
        install(name, definition)
