"""One round on the control channel, in which the ranks compare where they are and what they have been given."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardir.comm.connections import roll_call
from shardir.comm.connections.links import Links
from shardir.comm.groups import PeerError
from shardir.comm.in_step import status as statuses
from shardir.comm.in_step.blocks import DAMAGED, CallHistory, Details, OpenCall
from shardir.comm.in_step.checksums import Checksum
from shardir.comm.in_step.ledger import Ledger, Note
from shardir.comm.in_step.status import Status


class Outcome(NamedTuple):
    """How a meeting has ended. It is the same on every rank, since all see the same statuses."""

    problem: str | None = None
    signals: frozenset[int] = frozenset()
    """The signals whose handlers must run first. Nothing has been compared, and the ranks meet again afterwards."""


class Meetings:
    """Holds this rank's meetings, and the notes that wait for the next one."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self.ledger = Ledger()

    def hold(
        self, status: Status, details: Details | None, call: OpenCall, timeout: float
    ) -> Outcome:
        """Posts this rank's status, with digests of its details and its notes, and compares it with the others'."""
        round = self._links.control.round
        values = self._values_of(details)
        summary = self.ledger.summary(round + 1, wait=call.saves or call.restores)
        status = status._replace(digest=_digest(values), summary=summary)
        if call.ballot:
            status = status._replace(ballot=_digest({"ballot": str(call.ballot())}))
        self._links.control.post(message := status.encode())
        is_first = status.began == round
        messages = (
            self._await_all(status.call, timeout)
            if is_first
            else self._links.control.collect(timeout)
        )
        is_routine = not (status.aborted or status.signals or status.version == DAMAGED)
        if is_routine and all(other == message for other in messages):
            self.ledger.compare([summary])
            return Outcome()
        return self._resolve([Status.decode(other) for other in messages], round, values, call)

    def postpone(self, name: str, details: Details | None, history: CallHistory) -> None:
        """Stands in for a meeting. The next one compares what this one would have."""
        checksum = Checksum((name, _digest(_as_text(details))))
        self.ledger.notes.append(
            Note(name, statuses.SAME_CALLS, checksum, None, history, self._links.control.round)
        )

    def _resolve(
        self, everyone: Sequence[Status], round: int, values: Mapping[str, str], call: OpenCall
    ) -> Outcome:
        """The slow path of a meeting, for statuses that differ or that report something."""
        if signals := statuses.signals_to_handle(everyone, round):
            self.ledger.drop_unused()
            return Outcome(signals=signals)
        if problem := self._difference_in_calls(everyone, values):
            self.ledger.drop_from(round)
            return Outcome(problem)
        call.is_unanimous = len({status.ballot for status in everyone}) == 1
        problem = self._difference_in_notes(everyone)
        return Outcome(None if call.restores else problem)

    def _values_of(self, details: Details | None) -> dict[str, str]:
        """Evaluates the details. What they add to the ledger are the call's arguments, which nothing has used yet."""
        earlier = len(self.ledger.notes)
        values = _as_text(details)
        for note in self.ledger.notes[earlier:]:
            note.is_used = False
        return values

    def _await_all(self, call: str, timeout: float) -> list[bytes]:
        """Collects the round. If that takes long, it finds out what the missing ranks are doing instead."""
        control = self._links.control
        deadline = time.monotonic() + timeout
        inquiry = self._links.roll_call.inquiry(call)
        while (now := time.monotonic()) + roll_call.INTERVAL_SECONDS < deadline:
            try:
                return control.collect(roll_call.INTERVAL_SECONDS)
            except PeerError:
                if (
                    time.monotonic() - now < 0.99 * roll_call.INTERVAL_SECONDS
                ):  # no timeout: a rank has died
                    raise
            next(inquiry, None)
        return control.collect(max(deadline - now, 0.001))

    def _difference_in_calls(
        self, everyone: Sequence[Status], values: Mapping[str, str]
    ) -> str | None:
        """Returns why the ranks cannot make this call. It closes their groups, or opens them again, as need be."""
        problem = statuses.failure(everyone) or statuses.difference_in_calls(everyone)
        if problem and not statuses.leave_groups_usable(everyone):
            self._links.abort(problem)
        if problem := problem or statuses.difference_in_state(everyone):
            return problem
        if any(status.aborted for status in everyone):
            self._links.reconnect()
        if len({status.digest for status in everyone}) > 1:
            details = self._links.host_group().all_gather_object(values)
            return statuses.difference_in_details(everyone[0].call, details)
        return None

    def _difference_in_notes(self, everyone: Sequence[Status]) -> str | None:
        difference = self.ledger.compare([status.summary for status in everyone])
        return (
            self.ledger.explain(difference, self._links.host_group().all_gather_object)
            if difference
            else None
        )


def _as_text(details: Details | None) -> dict[str, str]:
    return {key: str(value) for key, value in details().items()} if details else {}


def _digest(values: Mapping[str, str]) -> bytes:
    return hashlib.blake2b(repr(sorted(values.items())).encode(), digest_size=8).digest()
