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
from types import FrameType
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
"""The store's key for the number of questions so far."""

_SHOWN = 4
"""The most ranks that a message lists."""

# The innermost frame outside these is the line of the user's script.
_LIBRARIES = (
    os.path.dirname(shardir.__file__) + os.sep,
    *map(sysconfig.get_path, ("purelib", "stdlib")),
    "<frozen",
)
_WAY_OUT = (
    "every rank must make this call. To write the weights, call shardir.save or save_pretrained "
    "on every rank; or take full_tensor() of each on every rank, and only then write on rank 0"
)

logger = logging.getLogger("shardir")


class Whereabouts(NamedTuple):
    """Where a rank's main thread is."""

    round: int
    """The next round of the control channel that it will post to."""
    line: str
    is_in_barrier: bool
    """Whether it waits for all ranks in `dist.barrier`."""

    def __str__(self) -> str:
        if self.is_in_barrier:
            return f"waits in dist.barrier() at {self.line}"
        return f"is at {self.line}"


class RollCall:
    """Asks the other ranks where they are, and has a thread that answers for this one.

    Questions and answers go through the process group's store.
    """

    def __init__(self, store: Store, attempt: str, control: ControlChannel) -> None:
        self._control = control
        self._rank = dist.get_rank()
        self._size = dist.get_world_size()
        self._answered = 0
        self._poller = Poller(store, attempt, INTERVAL_SECONDS / 2, self._answer)

    def inquiry(self, call: str) -> Iterator[None]:
        """Looks into a long wait. The caller advances this generator once after each interval.

        Only the first rank to ask does anything. Once two answers are in, it logs who is missing.
        If they show a deadlock, then or later, it raises.
        """
        store = self._poller.store
        with suppress(RuntimeError):  # the store's host has gone, which the meeting will report
            if store.add(f"inquiry/{self._control.round}", 1) > 1:
                return
            answers: list[dict[int, Whereabouts | None]] = []
            while True:
                question = store.add(_QUESTIONS, 1)
                yield
                answers.append(self._missing(question))
                if len(answers) >= 2 and _is_deadlock(*answers[-2:]):
                    raise ShardirError(
                        f"the ranks deadlock: {self._describe(call, answers[-1])}; {_WAY_OUT}"
                    )
                if len(answers) == 2 and answers[-1]:
                    situation = self._describe(call, answers[-1])
                    logger.warning("shardir: %s. Unless that is just slow, %s", situation, _WAY_OUT)

    def stop(self) -> None:
        self._poller.stop()

    def _answer(self) -> None:
        store = self._poller.store
        if (question := store.add(_QUESTIONS, 0)) > self._answered:
            self._answered = question
            store.set(f"place/{self._rank}", json.dumps([question, *self._place()]))

    def _missing(self, question: int) -> dict[int, Whereabouts | None]:
        """Returns where the ranks are that have not come to this meeting, or None if silent."""
        others = (rank for rank in range(self._size) if rank != self._rank)
        places = {rank: self._read(rank, question) for rank in others}
        return {
            rank: place
            for rank, place in places.items()
            if place is None or place.round < self._control.round
        }

    def _read(self, rank: int, question: int) -> Whereabouts | None:
        """Returns a rank's answer to this question or a later one, if it has given any."""
        key = f"place/{rank}"
        if not self._poller.store.check([key]):
            return None
        answered, *fields = json.loads(self._poller.store.get(key))
        return Whereabouts(*fields) if answered >= question else None

    def _describe(self, call: str, missing: Mapping[int, Whereabouts | None]) -> str:
        others = [f"rank {rank} {place or 'does not answer'}" for rank, place in missing.items()]
        more = [f"{len(others) - _SHOWN} more are missing"] if len(others) > _SHOWN else []
        listed = ", ".join(others[:_SHOWN] + more)
        return f"rank {self._rank} waits in {call} at {self._place().line}, while {listed}"

    def _place(self) -> Whereabouts:
        """Returns where this rank's main thread is. Any thread may ask."""
        innermost = sys._current_frames()[threading.main_thread().ident or 0]
        stack = list(traceback.walk_stack(innermost))
        users = (at for at in stack if not at[0].f_code.co_filename.startswith(_LIBRARIES))
        frame, line = next(users, stack[-1])
        is_in_barrier = any(_is_barrier(each) for each, _ in stack)
        return Whereabouts(self._control.round, f"{frame.f_code.co_filename}:{line}", is_in_barrier)


def _is_barrier(frame: FrameType) -> bool:
    """Whether a frame is that of `dist.barrier` over all ranks."""
    return (
        frame.f_globals.get("__name__") == dist.barrier.__module__
        and frame.f_code.co_name == "barrier"
        and frame.f_locals.get("group") in (None, dist.group.WORLD)
    )


def _is_deadlock(
    before: Mapping[int, Whereabouts | None], now: Mapping[int, Whereabouts | None]
) -> bool:
    """Whether a missing rank stays in a barrier, which cannot end while this rank waits here."""
    return any(
        place and place.is_in_barrier and place == before.get(rank) for rank, place in now.items()
    )
