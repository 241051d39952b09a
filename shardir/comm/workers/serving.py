"""A worker's process: it calls the functions that the script sends, until the script has gone."""

import logging
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch

from shardir.comm.workers import held, peers
from shardir.comm.workers.channel import Channel
from shardir.comm.workers.failures import Failure, Reply
from shardir.comm.workers.wire import Command, Mode, dump_reply


class Server:
    """Runs commands in their order.

    The failure of one that the script does not wait for is kept, and is the reply to the next one
    that it does wait for.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._late: Failure | None = None

    def serve(self) -> NoReturn:
        while True:
            self._channel.wait(None)
            command = Command(*pickle.loads(self._channel.receive()))
            if command.mode < Mode.ANSWERS:
                self._run_unwatched(command)
            else:
                self._answer(command)
            held.attachments.clear()

    def _run_unwatched(self, command: Command) -> None:
        try:
            _receive_attachments(command)
            _call(command)
        except Exception as error:
            failure = self._late or Failure.of(error)._replace(is_late=True)
            self._late = failure._replace(spoils=failure.spoils or command.mode == Mode.WRITES)

    def _answer(self, command: Command) -> None:
        try:
            _receive_attachments(command)
            reply = self._reply_to(command)
            message = dump_reply(reply)
        except Exception as error:
            reply = Reply(None, Failure.of(error))
            message = dump_reply(reply)
        self._channel.send(message)
        if reply.failure and command.mode == Mode.COMMUNICATES:
            self._wake_the_others(reply.failure)

    def _reply_to(self, command: Command) -> Reply:
        late, self._late = self._late, None
        if late:
            return Reply(None, late)
        if command.mode == Mode.COMMUNICATES and peers.current:
            return peers.current.attempt(partial(_call, command))[0]
        return Reply(_call(command))

    def _wake_the_others(self, failure: Failure) -> None:
        """Aborts the groups, unless the script soon shows that no rank waits for this one."""
        links = peers.current and peers.current.links
        if links and not self._channel.wait(0 if failure.is_echo else links.patience):
            links.abort(f"rank {held.rank} raised {failure.kind}: {failure.message}")


def _receive_attachments(command: Command) -> None:
    for shape, dtype in command.attachments:
        assert peers.current
        group = peers.current.everyone
        tensor = torch.empty(shape, dtype=dtype, device=held.gpu)
        wait = group.broadcast(tensor, 0) if command.is_broadcast else group.recv(tensor, 0)
        wait()
        held.attachments.append(tensor)


def _call(command: Command) -> Any:
    results = pickle.loads(command.function)(held.rank)
    if command.number is None:
        return results
    held.values.update(((command.number, index), item) for index, item in enumerate(results))
    return {index: item for index, item in enumerate(results) if type(item) is tuple}


# The script sends these as commands.


def connect(
    store: tuple[str, int], size: int, has_gpu: bool, variables: Mapping[str, str], rank: int
) -> None:
    os.environ.update(variables)
    device = held.gpu if has_gpu else torch.device("cpu")
    peers.current = peers.Peers(peers.TCPStore(*store), rank, size, device, threading.Event())


def has_aborted(rank: int) -> bool:
    return peers.current is not None and peers.current.links.is_aborted


def reconnect(rank: int) -> None:
    assert peers.current
    peers.current.reconnect()


def drop(keys: Iterable[held.Key], rank: int) -> None:
    for key in keys:
        held.values.pop(key, None)


def drop_results(number: int, rank: int) -> None:
    drop([key for key in held.values if key[0] == number], rank)


def nothing(rank: int) -> None:
    pass


def finish(status: int, rank: int) -> NoReturn:
    """Ends the process at once. Destroying a process group would wait for the other ranks."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def serve(channel: Channel, rank: int, local_rank: int) -> NoReturn:
    held.rank = rank
    held.gpu = torch.device("cuda", local_rank)
    # The script runs the same functions, and so gives the same warnings.
    warnings.simplefilter("ignore")
    logging.getLogger("shardir").setLevel(logging.CRITICAL)
    torch.set_grad_enabled(False)
    try:
        Server(channel).serve()
    except OSError:
        finish(1, rank)
