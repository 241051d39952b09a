"""A meeting: one round on the control channel, in which the ranks compare their statuses."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardir.comm.connections import roll_call
from shardir.comm.connections.links import Links
from shardir.comm.groups import PeerError
from shardir.comm.in_step import status as statuses
from shardir.comm.in_step.blocks import DAMAGED, Details, OpenBlock, WorldHistory
from shardir.comm.in_step.checksums import Checksum
from shardir.comm.in_step.ledger import Ledger, Note
from shardir.comm.in_step.status import Status


class MeetingOutcome(NamedTuple):
    """How a meeting has ended. It is the same on every rank, since all see the same statuses."""

    problem: str | None = None
    signals: frozenset[int] = frozenset()
    """The signals whose handlers must run first. If any, the ranks must meet again afterwards."""


class Meetings:
    """Holds this rank's meetings, and the notes that wait for the next one."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self.ledger = Ledger()

    def hold(
        self, status: Status, details: Details | None, block: OpenBlock, timeout: float
    ) -> MeetingOutcome:
        """Posts this rank's status, with its details and notes as digests, and reads all."""
        control = self._links.control
        round = control.round
        # The details may add notes, so they come before the summary.
        values = self._values_of(details)
        summary = self.ledger.summary(round + 1, wait=block.saves or block.restores)
        status = status._replace(digest=_digest(values), summary=summary)
        if block.ballot:
            status = status._replace(ballot=_digest({"ballot": str(block.ballot())}))
        message = status.encode()
        control.post(message)
        is_first = status.began == round
        messages = self._await_all(status.call, timeout) if is_first else control.collect(timeout)
        # Nearly every meeting ends here, without decoding a message.
        is_routine = not (status.aborted or status.signals or status.version == DAMAGED)
        if is_routine and all(other == message for other in messages):
            self.ledger.compare([summary])
            return MeetingOutcome()
        return self._resolve([Status.decode(other) for other in messages], round, values, block)

    def postpone(self, name: str, details: Details | None, history: WorldHistory) -> None:
        """Stands in for a meeting. The next one compares what this one would have."""
        checksum = Checksum((name, _digest(_as_text(details))))
        round = self._links.control.round
        self.ledger.notes.append(Note(name, statuses.SAME_CALLS, checksum, None, history, round))

    def _resolve(
        self, everyone: Sequence[Status], round: int, values: Mapping[str, str], block: OpenBlock
    ) -> MeetingOutcome:
        """Returns the outcome for statuses that differ, or that report something."""
        if signals := statuses.signals_to_handle(everyone, round):
            self.ledger.drop_unused()
            return MeetingOutcome(signals=signals)
        if problem := self._difference_in_calls(everyone, values):
            self.ledger.drop_from(round)
            return MeetingOutcome(problem)
        block.is_unanimous = len({status.ballot for status in everyone}) == 1
        problem = self._difference_in_notes(everyone)
        # A load overwrites whatever the differing values have done to the state.
        return MeetingOutcome(None if block.restores else problem)

    def _values_of(self, details: Details | None) -> dict[str, str]:
        """Returns the details as text.

        Any notes that they add to the ledger are on the call's arguments, which nothing has used
        yet.
        """
        earlier = len(self.ledger.notes)
        values = _as_text(details)
        for note in self.ledger.notes[earlier:]:
            note.is_used = False
        return values

    def _await_all(self, call: str, timeout: float) -> list[bytes]:
        """Returns the round's messages. During a long wait, it asks where the missing ranks are."""
        control = self._links.control
        deadline = time.monotonic() + timeout
        inquiry = self._links.roll_call.inquiry(call)
        while (now := time.monotonic()) + roll_call.INTERVAL_SECONDS < deadline:
            try:
                return control.collect(roll_call.INTERVAL_SECONDS)
            except PeerError:
                waited = time.monotonic() - now
                if waited < 0.99 * roll_call.INTERVAL_SECONDS:  # no timeout, so a rank has died
                    raise
            next(inquiry, None)
        return control.collect(max(deadline - now, 0.001))

    def _difference_in_calls(
        self, everyone: Sequence[Status], values: Mapping[str, str]
    ) -> str | None:
        """Returns why the ranks cannot make this call, if they cannot.

        It aborts the groups if a collective may be half done. It reconnects aborted groups once all
        ranks are in step again, and before it needs one to exchange the details.
        """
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
        if difference is None:
            return None
        return self.ledger.explain(difference, self._links.host_group().all_gather_object)


def _as_text(details: Details | None) -> dict[str, str]:
    return {key: str(value) for key, value in details().items()} if details else {}


def _digest(values: Mapping[str, str]) -> bytes:
    return hashlib.blake2b(repr(sorted(values.items())).encode(), digest_size=8).digest()
