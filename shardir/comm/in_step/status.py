"""What a rank tells the others about where it is, and the errors that name their differences."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardir.comm.connections.control import MESSAGE_BYTES
from shardir.comm.in_step.blocks import DAMAGED
from shardir.comm.in_step.ledger import Summary
from shardir.support.errors import ShardirError

_FIXED_FIELDS = "<qqqq??8s8sQ4q96s"
_FORMAT = struct.Struct(f"{_FIXED_FIELDS}{MESSAGE_BYTES - struct.calcsize(_FIXED_FIELDS)}s")
_SHOWN = 4
SAME_CALLS = "every rank must make the same calls in the same order"


class Status(NamedTuple):
    """Where a rank is. Ranks that are in step post equal statuses."""

    call: str
    world: int
    """Tells the steps of one process apart."""
    began: int
    """The round of the control channel in which the outermost call began."""
    collectives: int
    """How many the rank has started since the ranks last met, or -1 if the groups are not fit to carry on."""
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
        fixed = (self.world, self.began, self.collectives, self.version, self.aborted, self.failed)
        signal_bits = sum(1 << number for number in self.signals)
        texts = (text.encode(errors="replace") for text in (self.call, self.reason))
        return _FORMAT.pack(*fixed, self.digest, self.ballot, signal_bits, *self.summary, *texts)

    @staticmethod
    def decode(message: bytes) -> Status:
        world, began, collectives, version, aborted, failed, digest, ballot, signal_bits, *rest = (
            _FORMAT.unpack(message)
        )
        signals = frozenset(
            number for number in range(signal_bits.bit_length()) if signal_bits >> number & 1
        )
        call, reason = (text.rstrip(b"\0").decode(errors="ignore") for text in rest[-2:])
        summary = Summary(*rest[:-2])
        return Status(
            call,
            world,
            began,
            collectives,
            aborted,
            version,
            failed,
            digest,
            ballot,
            signals,
            summary,
            reason,
        )


def reason_of(error: BaseException) -> str:
    return str(error) if isinstance(error, ShardirError) else f"{type(error).__name__}: {error}"


def leave_groups_usable(statuses: Sequence[Status]) -> bool:
    """Whether all ranks stopped after the same collectives of the same call, so that none is left half done."""
    positions = {(status.began, status.collectives) for status in statuses}
    return len(positions) == 1 and statuses[0].collectives >= 0


def signals_to_handle(statuses: Sequence[Status], round: int) -> frozenset[int]:
    """Returns the signals that any rank reports, provided that no rank is in the middle of a call."""
    are_between_calls = all(status.began == round and not status.failed for status in statuses)
    return frozenset(
        number for status in statuses for number in status.signals if are_between_calls
    )


def failure(statuses: Sequence[Status]) -> str | None:
    """The first rank's error that is not just the result of another's."""
    failed = [(not status.reason, rank) for rank, status in enumerate(statuses) if status.failed]
    if not failed:
        return None
    _, rank = min(failed)
    return f"rank {rank} failed in {statuses[rank].call}: {statuses[rank].reason or 'it lost touch with another rank'}"


def difference_in_calls(statuses: Sequence[Status]) -> str | None:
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
    way_out = "load a checkpoint, or start the job again"
    for status in statuses:
        if status.version == DAMAGED:
            return f"{status.reason}; {way_out}"
    for rank, status in enumerate(statuses):
        if status.version != statuses[0].version:
            return f"an earlier call failed, and updated the state of only one of rank 0 and rank {rank}; {way_out}"
    return None


def difference_in_details(call: str, details: Sequence[Mapping[str, str]]) -> str:
    """Says how the ranks' details differ. They must differ in something."""
    name, rank = next(
        (name, rank)
        for rank, theirs in enumerate(details)
        for name in (*details[0], *theirs)
        if details[0].get(name) != theirs.get(name)
    )
    first, other = (details[index].get(name, "absent") for index in (0, rank))
    return f"in {call}, {name} is {first} on rank 0, but {other} on rank {rank}; it must be the same on every rank"
