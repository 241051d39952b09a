"""Keeping the processes in step.

Each call begins with a meeting, in which the ranks compare where they are. A rank that fails posts
its error in place of its next status, and aborts its groups, which wakes the ranks that wait for it
in a collective.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from shardir.comm.connections.links import Links, LostStateError
from shardir.comm.groups import UNKNOWN_COUNT, PeerError
from shardir.comm.in_step import status as statuses
from shardir.comm.in_step.blocks import Details, OpenBlock, WorldHistory
from shardir.comm.in_step.meetings import Meetings
from shardir.comm.in_step.signals import Signals
from shardir.comm.in_step.status import Status, reason_of
from shardir.support.errors import ShardirError

_REASON_SECONDS = 10.0
"""How long a rank that another has woken waits to learn why."""

_EXIT = "its exit"


@dataclass
class _UserCall:
    """The call that the user has made, with the blocks that are open inside it."""

    history: WorldHistory
    name: str
    began: int
    """The round of the control channel in which the call began."""
    blocks: list[OpenBlock] = field(default_factory=list)
    """The open blocks, outermost first."""
    verdict: BaseException | None = None
    """An error that every rank already knows of."""


class Lockstep:
    """Holds the meetings of this process's blocks, and tells the other ranks when one fails.

    A process has only one, since a rank can also be out of step by being in another `World`.
    """

    def __init__(self, links: Links) -> None:
        self._links = links
        self._call: _UserCall | None = None
        self._last_began = 0
        self._meetings = Meetings(links)
        self._signals = Signals(lambda: self._call is not None)
        self.ledger = self._meetings.ledger

    @contextmanager
    def in_step(
        self, history: WorldHistory, name: str, details: Details | None, block: OpenBlock
    ) -> Generator[OpenBlock]:
        """Opens a block that all ranks enter together. See `World.in_step`."""
        outer = self._call
        self._call = call = self._admit(outer, history, name, block)
        try:
            if outer is None and not block.unchecked:
                self._begin(call, details)
            elif outer and (details is not None or block.saves or outer.history is not history):
                self._meet_inside(call, history, name, details)
            yield block
            # The alarm's thread may have aborted NCCL meanwhile, and then the results are wrong.
            self._links.require_usable()
            history.record(block)
            self._signals.after_call(block)
        except BaseException as error:
            if block.writes:
                failure = f"rank {self._links.rank} failed midway through {call.name}"
                history.damage(f"{failure}, so the state is partly updated")
            # A failure is posted once, and only if it ends the call and is news to the others.
            if outer is None and call.verdict is None:
                self._fail(call, error)
            raise
        finally:
            call.blocks.pop()
            self._call = outer

    def announce_exit(self, is_orderly: bool) -> str | None:
        """Posts that this rank is exiting, so that the others can say so and need not wait for it.

        It is the last chance for the handlers of signals, and for checksums that were still on the
        GPU at the last meeting. Returns the error if those differ.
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
            return self.announce_exit(is_orderly)  # the handlers may have made calls
        if not everyone or any(each.call != _EXIT for each in everyone):
            return None
        difference = self.ledger.compare([each.summary for each in everyone])
        return self.ledger.describe(difference) if difference else None

    def _admit(
        self, call: _UserCall | None, history: WorldHistory, name: str, block: OpenBlock
    ) -> _UserCall:
        """Opens a block in the current call, or in a new one if there is none. Returns the call."""
        if call is None:
            # This may run handlers that make calls of their own, so the round is read after it.
            self._signals.before_call(block)
            # An unchecked block has no meeting, and carries on the call before it.
            began = self._last_began if block.unchecked else self._links.control.round
            call = _UserCall(history, name, began)
        elif block.saves and any(each.writes for each in call.blocks):
            raise ShardirError(
                f"{name} was called in the middle of {call.name}; call it between two steps"
            )
        call.blocks.append(block)
        return call

    def _begin(self, call: _UserCall, details: Details | None) -> None:
        """Holds a call's first meeting, and holds it again after any signal handlers have run."""
        while signals := self._meet(call, call.history, call.name, details):
            self._call = None  # handlers run outside the call, so that they can make their own
            try:
                self._signals.run(signals)
            except BaseException as error:
                call.verdict = error
                raise
            finally:
                self._call = call
            call.began = self._links.control.round
        self._last_began = call.began

    def _meet_inside(
        self, call: _UserCall, history: WorldHistory, name: str, details: Details | None
    ) -> None:
        """Holds the meeting of a nested block, or postpones it if that is in an unchecked one."""
        block = call.blocks[-1]
        must_meet = block.must_meet or block.saves or block.restores
        if not must_meet and any(each.unchecked for each in call.blocks):
            self._meetings.postpone(name, details, history)
        else:
            self._meet(call, history, f"{call.name} ({name})", details)

    def _meet(
        self, call: _UserCall, history: WorldHistory, name: str, details: Details | None
    ) -> frozenset[int]:
        """Holds a meeting, and raises on all ranks unless they can go on.

        Returns the signals whose handlers must run first.
        """
        if call.verdict is not None:
            raise call.verdict
        self._links.require_usable()
        outermost = call.blocks[0]
        status = self._status(history.world, name, call.began)
        if self._links.control.round == call.began:
            status = status._replace(signals=self._signals.to_report(outermost))
        if not outermost.restores:  # a load is welcome whatever has happened to the state
            status = status._replace(version=history.version, reason=history.cause_of_damage)
        outcome = self._meetings.hold(status, details, call.blocks[-1], history.timeout)
        self._links.activity.reset()
        if outcome.problem:
            call.verdict = ShardirError(outcome.problem)
            raise call.verdict
        return outcome.signals

    def _fail(self, call: _UserCall, error: BaseException) -> None:
        """Makes sure that no rank goes on waiting for this one.

        If `error` only echoes another rank's failure, it raises that one instead.
        """
        links = self._links
        # No rank can have begun a collective before the call's first meeting. Both of these are
        # read first, since the post advances the round, and the abort below is this rank's own.
        has_met = links.control.round > call.began
        was_woken = has_met and links.is_aborted
        # The post precedes the abort, so that the ranks which the abort wakes can read why.
        status = self._post_failure(call, error)
        is_half_done = status.collectives == UNKNOWN_COUNT
        if has_met and (is_half_done or not self._have_all_stopped_alike()):
            links.abort(f"rank {links.rank} failed in {call.name}: {reason_of(error)}")
        links.activity.reset()
        if isinstance(error, PeerError):
            self._raise_cause(call, error)
        elif was_woken and not isinstance(error, LostStateError):
            links.require_usable()

    def _post_failure(self, call: _UserCall, error: BaseException) -> Status:
        """Posts a status that says that this rank has failed, and returns it."""
        is_echo = isinstance(error, PeerError)
        status = self._status(call.history.world, call.name, call.began)
        status = status._replace(failed=True, reason="" if is_echo else reason_of(error))
        has_met = self._links.control.round > call.began
        is_interrupt = has_met and not isinstance(error, Exception)
        if is_echo or is_interrupt:  # it may have stopped inside a collective
            status = status._replace(collectives=UNKNOWN_COUNT)
        self.ledger.drop_from(self._links.control.round)
        with suppress(PeerError):
            self._links.control.post(status.encode())
        return status

    def _raise_cause(self, call: _UserCall, error: PeerError) -> None:
        """Raises the error of the rank that was lost, if it has posted one."""
        everyone = self._collect(min(_REASON_SECONDS, call.history.timeout))
        if any(status.failed and status.reason for status in everyone):
            raise ShardirError(str(statuses.failure(everyone))) from error
        error.add_note(f"(rank {self._links.rank} was in {call.name})")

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
