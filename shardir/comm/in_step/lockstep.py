"""Keeping the processes in step.

Each call begins with a meeting, in which the ranks compare where they are. A rank that fails posts its error in place
of its next status, and aborts its groups, which wakes the ranks that wait for it in a collective.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from shardir.comm.connections.links import Links, LostStateError
from shardir.comm.groups import PeerError
from shardir.comm.in_step import status as statuses
from shardir.comm.in_step.blocks import CallHistory, Details, OpenCall
from shardir.comm.in_step.meetings import Meetings
from shardir.comm.in_step.signals import Signals
from shardir.comm.in_step.status import Status, reason_of
from shardir.support.errors import ShardirError

_REASON_SECONDS = 10.0
"""How long a rank that another has woken waits to learn why."""

_EXIT = "its exit"


@dataclass
class _Outermost:
    """The call that the user has made, with the blocks that are open inside it."""

    history: CallHistory
    name: str
    began: int
    calls: list[OpenCall] = field(default_factory=list)
    verdict: BaseException | None = None
    """An error that every rank already knows of."""


class Lockstep:
    """There is one in a process, since a rank can also be out of step by being in another `World`."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._outermost: _Outermost | None = None
        self._last_began = 0
        self._meetings = Meetings(links)
        self._signals = Signals(lambda: self._outermost is not None)
        self.ledger = self._meetings.ledger

    @contextmanager
    def in_step(
        self, history: CallHistory, name: str, details: Details | None, call: OpenCall
    ) -> Generator[OpenCall]:
        """See `World.in_step`."""
        outer = self._outermost
        self._outermost = outermost = self._admit(outer, history, name, call)
        try:
            if outer is None and not call.unchecked:
                self._begin(outermost, details)
            elif outer and (details is not None or call.saves or outer.history is not history):
                self._meet_inside(outermost, history, name, details)
            yield call
            self._links.require_usable()
            history.record(call)
            self._signals.after_call(call)
        except BaseException as error:
            if call.writes:
                rank = self._links.rank
                history.damage(
                    f"rank {rank} failed midway through {outermost.name}, so the state is partly updated"
                )
            if outer is None and outermost.verdict is None:
                self._fail(outermost, error)
            raise
        finally:
            outermost.calls.pop()
            self._outermost = outer

    def announce_exit(self, is_orderly: bool) -> str | None:
        """Posts that this rank is exiting, so that the others can say so and need not wait for it.

        It is the last chance for the handlers of signals, and for checksums that were still on the GPU at the last
        meeting. Returns the error if those differ.
        """
        round = self._links.control.round
        status = self._status(0, _EXIT, round)._replace(signals=self._signals.left_at_exit())
        if is_orderly:
            status = status._replace(summary=self.ledger.summary(round, wait=True))
        with suppress(PeerError):
            self._links.control.post(status.encode())
        everyone = self._collect(self._links.patience) if is_orderly or status.signals else []
        if signals := statuses.signals_to_handle(everyone, round):
            with suppress(SystemExit, KeyboardInterrupt):
                self._signals.run(signals)
            return self.announce_exit(is_orderly)
        have_all_ended = bool(everyone) and all(each.call == _EXIT for each in everyone)
        difference = (
            self.ledger.compare([each.summary for each in everyone]) if have_all_ended else None
        )
        return self.ledger.describe(difference) if difference else None

    def _admit(
        self, outer: _Outermost | None, history: CallHistory, name: str, call: OpenCall
    ) -> _Outermost:
        """Returns the outermost call, with the new block open in it. An unchecked one carries on the call before."""
        if outer is None:
            self._signals.before_call(call)
            outer = _Outermost(
                history, name, self._last_began if call.unchecked else self._links.control.round
            )
        elif call.saves and any(each.writes for each in outer.calls):
            raise ShardirError(
                f"{name} was called in the middle of {outer.name}; call it between two steps"
            )
        outer.calls.append(call)
        return outer

    def _begin(self, outermost: _Outermost, details: Details | None) -> None:
        """Holds a call's first meeting. Signal handlers run outside the call, so that they can make their own."""
        while signals := self._meet(outermost, outermost.history, outermost.name, details):
            self._outermost = None
            try:
                self._signals.run(signals)
            except BaseException as error:
                outermost.verdict = error
                raise
            finally:
                self._outermost = outermost
            outermost.began = self._links.control.round
        self._last_began = outermost.began

    def _meet_inside(
        self, outermost: _Outermost, history: CallHistory, name: str, details: Details | None
    ) -> None:
        call = outermost.calls[-1]
        if any(each.unchecked for each in outermost.calls) and not (
            call.must_meet or call.saves or call.restores
        ):
            self._meetings.postpone(name, details, history)
        else:
            self._meet(outermost, history, f"{outermost.name} ({name})", details)

    def _meet(
        self, outermost: _Outermost, history: CallHistory, name: str, details: Details | None
    ) -> frozenset[int]:
        """Raises on all ranks unless they can go on. Returns the signals whose handlers must run first."""
        if outermost.verdict is not None:
            raise outermost.verdict
        self._links.require_usable()
        status = self._status(history.world, name, outermost.began)
        if self._links.control.round == outermost.began:
            status = status._replace(signals=self._signals.to_report(outermost.calls[0]))
        if not outermost.calls[0].restores:
            status = status._replace(version=history.version, reason=history.cause_of_damage)
        outcome = self._meetings.hold(status, details, outermost.calls[-1], history.timeout)
        self._links.activity.reset()
        if outcome.problem:
            outermost.verdict = ShardirError(outcome.problem)
            raise outermost.verdict
        return outcome.signals

    def _fail(self, outermost: _Outermost, error: BaseException) -> None:
        """Makes sure that no rank goes on waiting for this one. Raises if `error` only echoes another rank's."""
        links = self._links
        has_met = (
            links.control.round > outermost.began
        )  # before that, no rank can have begun a collective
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
        status = status._replace(
            failed=True, reason="" if isinstance(error, PeerError) else reason_of(error)
        )
        is_interrupt = (
            not isinstance(error, Exception) and self._links.control.round > outermost.began
        )
        if isinstance(error, PeerError) or is_interrupt:  # it may have stopped inside a collective
            status = status._replace(collectives=-1)
        self.ledger.drop_from(self._links.control.round)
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
        """Returns every rank's status, or nothing unless all of them answer in time."""
        with suppress(PeerError):
            return [Status.decode(message) for message in self._links.control.collect(seconds)]
        return []

    def _status(self, world: int, name: str, began: int) -> Status:
        is_first_meeting = self._links.control.round == began
        collectives = 0 if is_first_meeting else self._links.activity.comparable_count()
        return Status(name, world, began, collectives, self._links.is_aborted)
