"""Proving that the ranks have used the same values, such as their batches, with no message of its own.

Each rank notes a checksum of each value, and a summary of its notes rides on its status at the next meeting. A note
whose checksum is still on the GPU waits for a later meeting. Names are exchanged only after a difference.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from shardir.comm.in_step.blocks import CallHistory
from shardir.comm.in_step.checksums import Checksum


@dataclass
class Note:
    """One value that ranks must share."""

    name: str
    advice: str
    checksum: Checksum
    team: int | None
    """Only ranks that give the same number must share the value. None stands for all ranks."""
    history: CallHistory
    """That of the state which the value goes into."""
    round: int
    """The round of the control channel in which the next meeting takes place."""
    is_used: bool = True
    """False for the arguments of a call, until its meeting has let it begin."""


class Summary(NamedTuple):
    """A rank's notes, in a few bytes."""

    end: int = 0
    """It covers the notes of the rounds before this one."""
    of_all: int = 0
    teams: int = 0
    of_teams: int = 0


class Difference(NamedTuple):
    """Two ranks whose notes differ."""

    first: int
    other: int
    in_teams: bool
    end: int


class Ledger:
    """This rank's notes that have yet to be compared, oldest first."""

    def __init__(self) -> None:
        self.notes: list[Note] = []
        self._common_end: int | None = None

    def summary(self, end: int, wait: bool) -> Summary:
        """Sums up the rounds before `end`, as far as their checksums have arrived. With `wait`, they all do."""
        if self._common_end is not None and not wait:
            end = min(end, self._common_end)
        end = next(
            (note.round for note in self._before(end) if not note.checksum.has_arrived(wait)), end
        )
        of_all = self._part(end, in_teams=False)
        of_teams = self._part(end, in_teams=True)
        return Summary(
            end, _digest(of_all), hash(tuple(note.team for note in of_teams)), _digest(of_teams)
        )

    def compare(self, summaries: Sequence[Summary]) -> Difference | None:
        """Returns where the ranks differ, or else forgets the notes on which they agree.

        If their GPUs are not equally far, the next meeting compares as much as all of them have now.
        """
        ends = {summary.end for summary in summaries}
        self._common_end = min(ends) if len(ends) > 1 else None
        if len(ends) == 1 and (difference := _first_difference(summaries)):
            return difference
        agreed = min(ends) if len(ends) == 1 else 0
        self.notes = [note for note in self.notes if note.round >= agreed]
        for note in self.notes:
            note.is_used = True
        return None

    def explain(self, difference: Difference, exchange: Callable[[Any], list[Any]]) -> str:
        """Returns the error for a difference, and marks the state as damaged if the value has been used. Collective."""
        notes = self._part(difference.end, difference.in_teams)
        self.notes = []
        everyones = exchange(
            [(note.checksum.value, note.is_used, note.name, note.advice) for note in notes]
        )
        pairs = zip_longest(everyones[difference.first], everyones[difference.other])
        differing = (
            ours or theirs
            for ours, theirs in pairs
            if not (ours and theirs and ours[0] == theirs[0])
        )
        _, was_used, name, advice = next(filter(None, differing))
        problem = f"{name} differs between rank {difference.first} and rank {difference.other}"
        for note in notes if was_used else ():
            note.history.damage(f"the state is wrong, since {problem}")
        return f"{problem}; {advice}"

    def describe(self, difference: Difference) -> str:
        """Returns the error for a difference as well as one rank can, when the others may have gone."""
        notes = self._part(difference.end, difference.in_teams)
        names = " or ".join(dict.fromkeys(note.name for note in notes)) or "a value"
        advice = f"; {notes[0].advice}" if notes else ""
        return (
            f"{names} differs between rank {difference.first} and rank {difference.other}{advice}"
        )

    def drop_unused(self) -> None:
        self.notes = [note for note in self.notes if note.is_used]

    def drop_from(self, round: int) -> None:
        """Forgets the notes for a meeting that has failed, since the ranks may have stopped in different places."""
        self.notes = self._before(round)

    def _before(self, end: int) -> list[Note]:
        return [note for note in self.notes if note.round < end]

    def _part(self, end: int, in_teams: bool) -> list[Note]:
        return [note for note in self._before(end) if (note.team is not None) == in_teams]


def _digest(notes: Sequence[Note]) -> int:
    return hash(tuple(note.checksum.value for note in notes))


def _first_difference(summaries: Sequence[Summary]) -> Difference | None:
    leaders: dict[int, int] = {}
    for rank, summary in enumerate(summaries):
        leader = leaders.setdefault(summary.teams, rank)
        if summary.of_all != summaries[0].of_all:
            return Difference(0, rank, False, summary.end)
        if summary.of_teams != summaries[leader].of_teams:
            return Difference(leader, rank, True, summary.end)
    return None
