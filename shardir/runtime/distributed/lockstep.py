"""Keeping the processes in step.

Each call begins with one round on the control channel, in which the ranks compare where they are. A rank that fails
posts its error there, and aborts its groups, which wakes the ranks that wait for it in a collective.
"""

from __future__ import annotations

import hashlib
from collections.abc import Generator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from shardir.errors import ShardirError
from shardir.runtime.distributed import status as statuses
from shardir.runtime.distributed.calls import CallHistory, Details, OpenCall
from shardir.runtime.distributed.groups import PeerError
from shardir.runtime.distributed.links import Links, LostStateError
from shardir.runtime.distributed.status import HALF_WRITTEN, Status, reason_of

_REASON_SECONDS = 10.0
"""How long a rank that another has woken waits to learn why."""


@dataclass
class _Outermost:
    history: CallHistory
    name: str
    call: OpenCall
    began: int
    verdict: ShardirError | None = None
    """An error that every rank already knows of."""


class Lockstep:
    """There is one in a process, since a rank can also be out of step by being in another `World`."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._outermost: _Outermost | None = None

    @contextmanager
    def in_step(self, history: CallHistory, name: str, details: Details | None, call: OpenCall) -> Generator[OpenCall]:
        outer = self._outermost
        self._outermost = outermost = outer or _Outermost(history, name, call, self._links.control.round)
        try:
            if outer is None or details is not None or outer.history is not history:
                self._meet(outermost, history, f"{outer.name} ({name})" if outer else name, details)
            yield call
            self._links.require_usable()
        except BaseException as error:
            if call.writes:
                history.version, history.failed_call = HALF_WRITTEN, outermost.name
            if outer is None and outermost.verdict is None:
                self._fail(outermost, error)
            raise
        finally:
            self._outermost = outer
        _record(history, call)

    def announce_exit(self, wait: bool) -> None:
        """Posts that this rank is exiting, so that the others can say so and need not wait for it."""
        with suppress(PeerError):
            self._links.control.post(self._status(0, "its exit", self._links.control.round).encode())
        if wait:
            self._collect(self._links.patience)

    def _meet(self, outermost: _Outermost, history: CallHistory, name: str, details: Details | None) -> None:
        if outermost.verdict is not None:
            raise outermost.verdict
        self._links.require_usable()
        values = {key: str(value) for key, value in details().items()} if details else {}
        status = self._status(history.world, name, outermost.began)._replace(digest=_digest(values))
        if not outermost.call.restores:
            status = status._replace(version=history.version, reason=history.failed_call)
        self._links.control.post(message := status.encode())
        messages = self._links.control.collect(history.timeout)
        if status.aborted or status.version == HALF_WRITTEN or any(other != message for other in messages):
            self._resolve(outermost, [Status.decode(other) for other in messages], values)
        self._links.activity.reset()

    def _resolve(self, outermost: _Outermost, everyone: list[Status], values: Mapping[str, str]) -> None:
        """The slow path of a meeting. All ranks see the same statuses, so they all raise or all carry on."""
        problem = statuses.failure(everyone) or statuses.difference_in_calls(everyone)
        if problem and not statuses.leave_groups_usable(everyone):
            self._links.abort(problem)
        problem = problem or statuses.difference_in_state(everyone)
        if not problem and any(status.aborted for status in everyone):
            self._links.reconnect()
        if not problem and len({status.digest for status in everyone}) > 1:
            details = self._links.host_group().all_gather_object(values)
            problem = statuses.difference_in_details(everyone[0].call, details)
        if problem:
            self._links.activity.reset()
            outermost.verdict = ShardirError(problem)
            raise outermost.verdict

    def _fail(self, outermost: _Outermost, error: BaseException) -> None:
        """Makes sure that no rank goes on waiting for this one. Raises if `error` only echoes another rank's."""
        links = self._links
        has_met = links.control.round > outermost.began  # before that, no rank can have begun a collective
        was_woken = has_met and links.is_aborted
        status = self._post_failure(outermost, error)
        if has_met and (status.collectives < 0 or not self._have_all_stopped_alike()):
            links.abort(f"rank {links.rank} failed in {outermost.name}: {reason_of(error)}")
        links.activity.reset()
        if isinstance(error, PeerError):
            self._raise_cause(outermost, error)
        elif was_woken and not isinstance(error, LostStateError):
            links.require_usable()

    def _post_failure(self, outermost: _Outermost, error: BaseException) -> Status:
        status = self._status(outermost.history.world, outermost.name, outermost.began)
        status = status._replace(failed=True, reason="" if isinstance(error, PeerError) else reason_of(error))
        is_interrupt = not isinstance(error, Exception) and self._links.control.round > outermost.began
        if isinstance(error, PeerError) or is_interrupt:  # it may have stopped inside a collective
            status = status._replace(collectives=-1)
        with suppress(PeerError):
            self._links.control.post(status.encode())
        return status

    def _raise_cause(self, outermost: _Outermost, error: PeerError) -> None:
        everyone = self._collect(min(_REASON_SECONDS, outermost.history.timeout))
        if any(status.failed and status.reason for status in everyone):
            raise ShardirError(str(statuses.failure(everyone))) from error
        error.add_note(f"(rank {self._links.rank} was in {outermost.name})")

    def _have_all_stopped_alike(self) -> bool:
        return statuses.leave_groups_usable(self._collect(self._links.patience))

    def _collect(self, seconds: float) -> list[Status]:
        """Every rank's status, or nothing unless all of them answer in time."""
        with suppress(PeerError):
            return [Status.decode(message) for message in self._links.control.collect(seconds)]
        return []

    def _status(self, world: int, name: str, began: int) -> Status:
        is_first_meeting = self._links.control.round == began
        collectives = 0 if is_first_meeting else self._links.activity.comparable_count()
        return Status(world, began, collectives, 0, self._links.is_aborted, False, b"", name, "")


def _record(history: CallHistory, call: OpenCall) -> None:
    if call.restores:
        history.version, history.failed_call = 0, ""
        history.attempts.clear()
    elif call.writes and history.version != HALF_WRITTEN:
        history.version += 1


def _digest(values: Mapping[str, str]) -> bytes:
    return hashlib.blake2b(repr(sorted(values.items())).encode(), digest_size=8).digest()
