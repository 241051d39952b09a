"""The script's side of its workers: it has them call functions, and deals with their failures."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, TypeVar

import torch

from shardir.comm.interrupts import signals_held
from shardir.comm.workers import serving
from shardir.comm.workers.failures import Failure, Reply, first_cause, leave_groups_usable
from shardir.comm.workers.handles import RemoteTensor, Spread
from shardir.comm.workers.messenger import DEFAULT_TIMEOUT, Messenger
from shardir.comm.workers.peers import LOOPBACK, Peers, host_store
from shardir.comm.workers.roster import Roster
from shardir.comm.workers.spawning import ON_LOOPBACK, Worker
from shardir.comm.workers.wire import Mode
from shardir.interop.private.custom_ops import definition_of, install

T = TypeVar("T")

Function = Callable[[int], T]
"""Is called with a rank, in that rank's process."""


class Crew:
    """The script, which is rank 0, and its workers. All of the script's worlds share one.

    Each worker runs its commands in order, so the script need wait only for those that communicate
    or that answer. Any thread may call the methods. Signals wait until a method has ended.
    """

    def __init__(self, workers: Sequence[Worker], has_gpus: bool, address: str | None) -> None:
        """`address` is where other nodes reach this one, or None if there are none."""
        self.size = len(workers) + 1
        self.device = torch.device("cuda", 0) if has_gpus else torch.device("cpu")
        self.peers: Peers | None = None
        self.failures = 0
        self.spoilt_by: list[str] = []
        """The failures after which the ranks' values no longer fit together."""
        self.roster = Roster(workers)
        self._messenger = Messenger(self.roster, partial(RemoteTensor.of, self))
        self.dropped = self._messenger.dropped
        self._workers = workers
        self._address = address
        self._numbers = count()
        self._ops: dict[str, bytes] = {}
        self._variables_before: dict[str, str | None] = {}
        self.roster.watch(self._messenger.flush_if_idle, self._abort)

    def connect(self) -> Peers:
        """Returns the script's process groups, which the first call makes."""
        with self._messenger.talking():
            if self.peers is None:
                self._ask_all(serving.nothing)  # The workers have finished their imports.
                self.peers = self._join_groups()
                if self.device.type == "cuda":
                    self._messenger.gpus = self.device, self.peers.everyone
            return self.peers

    def map(
        self, function: Function[Sequence[T]], mode: Mode, timeout: float = DEFAULT_TIMEOUT
    ) -> list[Spread[T]]:
        """Calls a function on all ranks. Returns a handle for each position of its results."""
        with self._messenger.talking():
            number = next(self._numbers)
            try:
                if mode == Mode.COMMUNICATES:
                    own, *tuples = self._together(function, number, timeout)
                else:
                    own, tuples = self._without_waiting(function, number, mode), []
            except Exception:
                if self.roster.end is None:  # the workers that have not failed hold results
                    self._messenger.post(partial(serving.drop_results, number), Mode.READS)
                raise
            results = [Spread(self, (number, index), item) for index, item in enumerate(own)]
            for rank, by_position in enumerate(tuples, 1):
                for position, item in by_position.items():
                    results[position].known[rank] = item
            return results

    def for_each(self, function: Function[object]) -> None:
        """Calls a function that writes in place on all ranks."""
        with self._messenger.talking():
            self._without_waiting(function, None, Mode.WRITES)

    def gather(self, function: Function[T], timeout: float = DEFAULT_TIMEOUT) -> list[T]:
        """Calls a function that may communicate on all ranks, and returns each one's result."""
        with self._messenger.talking():
            return self._together(function, None, timeout)

    def scatter(self, values: Mapping[int, T]) -> Spread[T]:
        """Gives each worker its own value."""
        with self._messenger.talking():
            spread = Spread(self, (next(self._numbers), 0), values[0])
            for worker in self._workers:
                self._messenger.queue(spread.storing(worker.rank, values[worker.rank]), worker)
            return spread

    def tell(self, rank: int, function: Function[object]) -> None:
        """Has one worker call a function, at the latest before the next that all ranks call."""
        with self._messenger.talking():
            self._messenger.queue(function, self._workers[rank - 1])

    def ask(self, rank: int, function: Function[T]) -> T:
        """Has one worker call a function, and returns its result."""
        with self._messenger.talking():
            self._messenger.post(function, Mode.ANSWERS, to=self._workers[rank - 1])
            return self._values_of(self._messenger.replies(of=self._workers[rank - 1]))[0]

    def share_ops(self, names: Iterable[str]) -> None:
        """Has the workers know these custom ops as the script does now."""
        for name in names:
            if (definition := definition_of(name)) != self._ops.get(name):
                with self._messenger.talking():
                    self._ask_all(partial(_install, name, definition))
                self._ops[name] = definition

    def stop(self, status: int = 0) -> None:
        """Ends the workers. The shards that they hold are lost."""
        with self._messenger.lock, signals_held():
            self.roster.stop(status)
            peers, self.peers, self._messenger.gpus = self.peers, None, None
            if peers:
                peers.close()
            _set_variables(self._variables_before)

    @staticmethod
    def as_rank_0(function: Function[T]) -> T:
        """Does the script's own share of a command."""
        return function(0)

    def _join_groups(self) -> Peers:
        store = host_store(self._address)
        variables = {} if self._address else ON_LOOPBACK
        place = (self._address or LOOPBACK, store.port)
        connect = partial(serving.connect, place, self.size, self.device.type == "cuda", variables)
        self._messenger.post(connect, Mode.ANSWERS)
        self._variables_before = {name: os.environ.get(name) for name in variables}
        _set_variables(variables)
        try:
            peers = Peers(store, 0, self.size, self.device, self.roster.lost)
            self._values_of(self._messenger.replies())
        except Exception as error:
            self.roster.give_up(f"the workers could not connect: {error}")
            raise
        return peers

    def _ask_all(self, function: Function[T]) -> list[T]:
        """Has each worker call a function that does not communicate."""
        self._messenger.post(function, Mode.ANSWERS)
        return self._values_of(self._messenger.replies())

    def _without_waiting(self, function: Function[T], number: int | None, mode: Mode) -> T:
        self._messenger.post(function, mode, number)
        try:
            return self.as_rank_0(function)
        except Exception as error:
            # The workers have most likely failed alike, which must not be raised a second time.
            self._messenger.post(serving.nothing, Mode.ANSWERS)
            theirs = [reply.failure for reply in self._messenger.replies().values()]
            own = Failure.of(error)
            has_written = mode == Mode.WRITES or any(each and each.spoils for each in theirs)
            self.failures += 1
            if has_written and not all(map(own.is_like, theirs)):
                self.spoilt_by.append(f"rank 0 raised {own.kind} while the workers wrote")
            raise

    def _together(self, function: Function[Any], number: int | None, timeout: float) -> list[Any]:
        """Returns every rank's value, or raises the error that has caused the others."""
        peers = self.peers or self.connect()
        self._messenger.post(function, Mode.COMMUNICATES, number)
        own, own_error = peers.attempt(partial(self.as_rank_0, function))
        if own.failure:
            patience = 0 if own.failure.is_echo else peers.links.patience
            if not self._messenger.have_all_replied(patience):
                self._abort(f"rank 0 raised {own.failure.kind}: {own.failure.message}")
        replies = {0: own} | self._messenger.replies(timeout)
        try:
            return self._values_of(replies, own_error)
        except Exception as error:
            # If it is in time, this question also keeps a worker that has failed from aborting.
            has_aborted = any(self._ask_all(serving.has_aborted)) or peers.links.is_aborted
            if has_aborted or not leave_groups_usable(replies):
                self._mend_groups(peers, str(error))
            raise

    def _values_of(self, replies: Mapping[int, Reply], own_error: Exception | None = None) -> Any:
        """Returns the replies' values, or takes note of their failures and raises the cause."""
        if (cause := first_cause(replies)) is None:
            return [reply.value for reply in replies.values()]
        self.failures += 1
        rank, failure = cause
        error = (
            own_error if own_error and not rank else failure.as_error(str(self._workers[rank - 1]))
        )
        if any(reply.failure and reply.failure.spoils for reply in replies.values()):
            self.spoilt_by.append(str(error))
        raise error

    def _mend_groups(self, peers: Peers, cause: str) -> None:
        """Connects gloo's groups anew. After an abort of NCCL, the GPUs' values mean nothing."""
        if peers.links.uses_nccl:
            return self.roster.lose(cause)
        self._messenger.post(serving.reconnect, Mode.ANSWERS)
        try:
            peers.reconnect()
            self._values_of(self._messenger.replies())
        except Exception as error:
            self.roster.give_up(f"{cause}, and the ranks could not connect again: {error}")

    def _abort(self, reason: str) -> None:
        if peers := self.peers:
            peers.links.abort(reason)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _install(name: str, definition: bytes, rank: int) -> None:
    install(name, definition)
