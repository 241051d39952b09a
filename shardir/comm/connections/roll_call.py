"""Finding out where the other ranks are, when they do not come to a meeting."""

from __future__ import annotations

import json
import logging
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.distributed_c10d import Store

import shardir
from shardir.comm.connections.control import ControlChannel
from shardir.comm.connections.polling import Poller
from shardir.support.errors import ShardirError

INTERVAL_SECONDS = 10.0
"""How long a rank waits before it asks, and then between one question and the next."""

_QUESTIONS = "roll call"
_SHOWN = 4
_LIBRARIES = (
    os.path.dirname(shardir.__file__) + os.sep,
    *map(sysconfig.get_path, ("purelib", "stdlib")),
    "<frozen",
)
_WAY_OUT = (
    "every rank must make this call. To write the weights, call shardir.save or save_pretrained on every rank; or take "
    "full_tensor() of each on every rank, and only then write on rank 0"
)

logger = logging.getLogger("shardir")


class Place(NamedTuple):
    """Where a rank's main thread is."""

    round: int
    """The next round of the control channel that it will post to."""
    line: str
    is_in_barrier: bool
    """Whether it waits for all ranks in `dist.barrier`."""

    def __str__(self) -> str:
        return (
            f"waits in dist.barrier() at {self.line}"
            if self.is_in_barrier
            else f"is at {self.line}"
        )


class RollCall:
    """Each rank has a thread that answers for it. Questions and answers go through the process group's store."""

    def __init__(self, store: Store, attempt: str, control: ControlChannel) -> None:
        self._control = control
        self._rank = dist.get_rank()
        self._size = dist.get_world_size()
        self._answered = 0
        self._poller = Poller(store, attempt, INTERVAL_SECONDS / 2, self._answer)

    def inquiry(self, call: str) -> Iterator[None]:
        """Looks into a long wait, one step after each interval. Only the first rank to ask does so.

        Once two answers are in, it logs who is missing. If they show a deadlock, then or later, it raises.
        """
        store = self._poller.store
        with suppress(RuntimeError):  # the store's host has gone, which the meeting will report
            if store.add(f"inquiry/{self._control.round}", 1) > 1:
                return
            answers: list[dict[int, Place | None]] = []
            while True:
                question = store.add(_QUESTIONS, 1)
                yield
                answers.append(self._missing(question))
                if len(answers) >= 2 and _is_deadlock(*answers[-2:]):
                    raise ShardirError(
                        f"the ranks deadlock: {self._describe(call, answers[-1])}; {_WAY_OUT}"
                    )
                if len(answers) == 2 and answers[-1]:
                    logger.warning(
                        "shardir: %s. Unless that is just slow, %s",
                        self._describe(call, answers[-1]),
                        _WAY_OUT,
                    )

    def stop(self) -> None:
        self._poller.stop()

    def _answer(self) -> None:
        store = self._poller.store
        if (question := store.add(_QUESTIONS, 0)) > self._answered:
            self._answered = question
            store.set(f"place/{self._rank}", json.dumps([question, *self._place()]))

    def _missing(self, question: int) -> dict[int, Place | None]:
        """Returns the places of the ranks that have not come to this meeting, or None where one gave no answer."""
        places = {
            rank: self._read(rank, question) for rank in range(self._size) if rank != self._rank
        }
        return {
            rank: place
            for rank, place in places.items()
            if place is None or place.round < self._control.round
        }

    def _read(self, rank: int, question: int) -> Place | None:
        if not self._poller.store.check([key := f"place/{rank}"]):
            return None
        answered, *fields = json.loads(self._poller.store.get(key))
        return Place(*fields) if answered >= question else None

    def _describe(self, call: str, missing: Mapping[int, Place | None]) -> str:
        others = [f"rank {rank} {place or 'does not answer'}" for rank, place in missing.items()]
        more = [f"{len(others) - _SHOWN} more are missing"] if len(others) > _SHOWN else []
        return f"rank {self._rank} waits in {call} at {self._place().line}, while {', '.join(others[:_SHOWN] + more)}"

    def _place(self) -> Place:
        stack = list(
            traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
        )
        users = (at for at in stack if not at[0].f_code.co_filename.startswith(_LIBRARIES))
        frame, line = next(users, stack[-1])
        is_in_barrier = any(
            (each.f_globals.get("__name__"), each.f_code.co_name)
            == (dist.barrier.__module__, "barrier")
            and each.f_locals.get("group") in (None, dist.group.WORLD)
            for each, _ in stack
        )
        return Place(self._control.round, f"{frame.f_code.co_filename}:{line}", is_in_barrier)


def _is_deadlock(before: Mapping[int, Place | None], now: Mapping[int, Place | None]) -> bool:
    """Whether a missing rank stays in a barrier, which cannot end while this rank waits here."""
    return any(
        place and place.is_in_barrier and place == before.get(rank) for rank, place in now.items()
    )
