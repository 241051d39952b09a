"""What a rank tells the others about where it is, and the errors that name their differences."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardir.comm.connections.control import MESSAGE_BYTES
from shardir.comm.in_step.blocks import DAMAGED
from shardir.comm.in_step.ledger import Summary
from shardir.support.errors import ShardirError

# In order: world, began, collectives, version; aborted, failed; digest, ballot; a bit for each
# signal; the summary; the call's name. The reason takes the rest of the message.
_FIXED_FIELDS = "<qqqq??8s8sQ4q96s"
_FORMAT = struct.Struct(f"{_FIXED_FIELDS}{MESSAGE_BYTES - struct.calcsize(_FIXED_FIELDS)}s")
_SHOWN = 4
"""The most ranks that an error lists."""
SAME_CALLS = "every rank must make the same calls in the same order"


class Status(NamedTuple):
    """Where a rank is. Ranks that are in step post equal statuses."""

    call: str
    world: int
    """Tells the worlds of one process apart. See `WorldHistory.world`."""
    began: int
    """The round of the control channel in which the outermost call began."""
    collectives: int
    """How many the rank has started since the ranks last met, or `UNKNOWN_COUNT`."""
    aborted: bool
    """Whether the rank has closed its groups."""
    version: int = 0
    """How many calls have changed the state, or `DAMAGED`."""
    failed: bool = False
    digest: bytes = b""
    """A digest of the call's details."""
    ballot: bytes = b""
    """A digest of a value in which ranks may differ."""
    signals: frozenset[int] = frozenset()
    """The signals whose handlers all ranks should run now."""
    summary: Summary = Summary()
    """The checksums of the values that the ranks must share."""
    reason: str = ""
    """Why this call failed, or what has damaged the state."""

    def encode(self) -> bytes:
        """Returns the status as one message of the control channel. Long texts are cut short."""
        fixed = (self.world, self.began, self.collectives, self.version, self.aborted, self.failed)
        signal_bits = sum(1 << number for number in self.signals)
        texts = (text.encode(errors="replace") for text in (self.call, self.reason))
        return _FORMAT.pack(*fixed, self.digest, self.ballot, signal_bits, *self.summary, *texts)

    @staticmethod
    def decode(message: bytes) -> Status:
        world, began, collectives, version, aborted, failed, *rest = _FORMAT.unpack(message)
        digest, ballot, signal_bits, *summary, call, reason = rest
        numbers = range(signal_bits.bit_length())
        return Status(
            call=_as_text(call),
            world=world,
            began=began,
            collectives=collectives,
            aborted=aborted,
            version=version,
            failed=failed,
            digest=digest,
            ballot=ballot,
            signals=frozenset(number for number in numbers if signal_bits >> number & 1),
            summary=Summary(*summary),
            reason=_as_text(reason),
        )


def _as_text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="ignore")  # the cut may have split a character


def reason_of(error: BaseException) -> str:
    """Returns an error as the text that other ranks show."""
    if isinstance(error, ShardirError):
        return str(error)
    return "; ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


def leave_groups_usable(statuses: Sequence[Status]) -> bool:
    """Whether all ranks stopped after the same collectives of one call, so none is half done."""
    positions = {(status.began, status.collectives) for status in statuses}
    return len(positions) == 1 and statuses[0].collectives >= 0


def signals_to_handle(statuses: Sequence[Status], round: int) -> frozenset[int]:
    """Returns the signals that any rank reports, or none if a rank is in the middle of a call."""
    if any(status.began != round or status.failed for status in statuses):
        return frozenset()
    return frozenset(number for status in statuses for number in status.signals)


def failure(statuses: Sequence[Status]) -> str | None:
    """Returns the error of the first rank that has failed, if any has.

    A rank with a reason of its own goes before one that has only lost touch with another.
    """
    failed = [rank for rank, status in enumerate(statuses) if status.failed]
    if not failed:
        return None
    rank = next((rank for rank in failed if statuses[rank].reason), failed[0])
    reason = statuses[rank].reason or "it lost touch with another rank"
    return f"rank {rank} failed in {statuses[rank].call}: {reason}"


def difference_in_calls(statuses: Sequence[Status]) -> str | None:
    """Returns the error if the ranks are in different calls."""
    places: dict[tuple[str, int, int], int] = {}
    for rank, status in enumerate(statuses):
        places.setdefault((status.call, status.world, status.began), rank)
    if len(places) == 1:
        return None
    first, *others = list(places.values())[:_SHOWN]
    parts = [f"rank {first} is in {statuses[first].call}"]
    parts += [f"rank {rank} in {_place(statuses[rank], statuses[first])}" for rank in others]
    return f"{', '.join(parts)}; {SAME_CALLS}"


def _place(status: Status, first: Status) -> str:
    # World 0 is the process itself, as when it connects or exits.
    is_another = status.world != first.world and 0 not in (status.world, first.world)
    return f"{status.call} of another step or model" if is_another else status.call


def difference_in_state(statuses: Sequence[Status]) -> str | None:
    """Returns the error if a rank's state is damaged, or has had other updates than rank 0's."""
    way_out = "load a checkpoint, or start the job again"
    for status in statuses:
        if status.version == DAMAGED:
            return f"{status.reason}; {way_out}"
    for rank, status in enumerate(statuses):
        if status.version != statuses[0].version:
            return (
                "an earlier call failed, and updated the state of only one of "
                f"rank 0 and rank {rank}; {way_out}"
            )
    return None


def difference_in_details(call: str, details: Sequence[Mapping[str, str]]) -> str:
    """Returns the error that names the first detail that differs. There must be one."""
    name, rank = next(
        (name, rank)
        for rank, theirs in enumerate(details)
        for name in (*details[0], *theirs)
        if details[0].get(name) != theirs.get(name)
    )
    first = details[0].get(name, "absent")
    other = details[rank].get(name, "absent")
    return (
        f"in {call}, {name} is {first} on rank 0, but {other} on rank {rank}; "
        "it must be the same on every rank"
    )
