"""Proving that the ranks have used the same values, such as their batches.

It needs no message of its own. Each rank notes a checksum of each value, and a summary of its notes
rides on its status at the next meeting. A note whose checksum is still on the GPU waits for a later
meeting. Names are exchanged only after a difference.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from shardir.comm.in_step.blocks import WorldHistory
from shardir.comm.in_step.checksums import Checksum


@dataclass
class Note:
    """One value that ranks must share."""

    name: str
    advice: str
    checksum: Checksum
    team: int | None
    """Only ranks that give the same number must share the value. None stands for all ranks."""
    history: WorldHistory
    """The history of the world whose state the value goes into, which a difference damages."""
    round: int
    """The round of the control channel in which the next meeting takes place."""
    is_used: bool = True
    """False for the arguments of a call, until its meeting has let it begin."""


class Summary(NamedTuple):
    """A rank's notes, in a few bytes."""

    end: int = 0
    """The summary covers the notes of the rounds before this one."""
    of_all: int = 0
    """A digest of the notes that all ranks must share."""
    teams: int = 0
    """A digest of the teams of the other notes. Ranks with the same one compare `of_teams`."""
    of_teams: int = 0
    """A digest of those other notes."""


class Difference(NamedTuple):
    """Two ranks whose notes differ."""

    first: int
    other: int
    in_teams: bool
    """Whether they differ in the notes of their teams, and not in those of all ranks."""
    end: int
    """The `end` of the summaries that differ."""


class Ledger:
    """This rank's notes that have yet to be compared, oldest first."""

    def __init__(self) -> None:
        self.notes: list[Note] = []
        self._common_end: int | None = None
        """How far all ranks' checksums had arrived, if the last meeting found them unequal."""

    def summary(self, end: int, wait: bool) -> Summary:
        """Returns a summary of the rounds before `end`, as far as their checksums have arrived.

        With `wait`, it waits for all of them.
        """
        if self._common_end is not None and not wait:
            end = min(end, self._common_end)
        for note in self._before(end):
            if not note.checksum.has_arrived(wait):
                end = note.round
                break
        of_all = self._part(end, in_teams=False)
        of_teams = self._part(end, in_teams=True)
        teams = hash(tuple(note.team for note in of_teams))
        return Summary(end, _digest(of_all), teams, _digest(of_teams))

    def compare(self, summaries: Sequence[Summary]) -> Difference | None:
        """Returns where the ranks differ, or else forgets the notes on which they agree.

        If their GPUs are not equally far, the next meeting compares as much as all of them have
        now.
        """
        ends = {summary.end for summary in summaries}
        are_comparable = len(ends) == 1
        self._common_end = None if are_comparable else min(ends)
        if are_comparable and (difference := _first_difference(summaries)):
            return difference
        agreed = min(ends) if are_comparable else 0
        self.notes = [note for note in self.notes if note.round >= agreed]
        for note in self.notes:
            note.is_used = True
        return None

    def explain(self, difference: Difference, exchange: Callable[[Any], list[Any]]) -> str:
        """Returns the error for a difference, which names the value. It is collective.

        If the value has been used, it also marks the state as damaged.
        """
        notes = self._part(difference.end, difference.in_teams)
        self.notes = []
        own = [(note.checksum.value, note.is_used, note.name, note.advice) for note in notes]
        everyones = exchange(own)
        # One rank may have more notes than the other.
        pairs = zip_longest(everyones[difference.first], everyones[difference.other])
        _, was_used, name, advice = next(
            ours or theirs
            for ours, theirs in pairs
            if not ours or not theirs or ours[0] != theirs[0]
        )
        problem = f"{name} differs between rank {difference.first} and rank {difference.other}"
        if was_used:
            for note in notes:
                note.history.damage(f"the state is wrong, since {problem}")
        return f"{problem}; {advice}"

    def describe(self, difference: Difference) -> str:
        """Returns the error for a difference without asking the others, who may have exited."""
        notes = self._part(difference.end, difference.in_teams)
        names = " or ".join(dict.fromkeys(note.name for note in notes)) or "a value"
        advice = f"; {notes[0].advice}" if notes else ""
        ranks = f"rank {difference.first} and rank {difference.other}"
        return f"{names} differs between {ranks}{advice}"

    def drop_unused(self) -> None:
        """Forgets the notes on a call's arguments, which its repeated meeting will make again."""
        self.notes = [note for note in self.notes if note.is_used]

    def drop_from(self, round: int) -> None:
        """Forgets the notes for a meeting that has failed.

        The ranks may have stopped in different places, and so have different notes.
        """
        self.notes = self._before(round)

    def _before(self, end: int) -> list[Note]:
        return [note for note in self.notes if note.round < end]

    def _part(self, end: int, in_teams: bool) -> list[Note]:
        return [note for note in self._before(end) if (note.team is not None) == in_teams]


def _digest(notes: Sequence[Note]) -> int:
    return hash(tuple(note.checksum.value for note in notes))


def _first_difference(summaries: Sequence[Summary]) -> Difference | None:
    """Compares each rank with rank 0, and with the first rank that is in the same teams."""
    leaders: dict[int, int] = {}
    for rank, summary in enumerate(summaries):
        leader = leaders.setdefault(summary.teams, rank)
        if summary.of_all != summaries[0].of_all:
            return Difference(0, rank, False, summary.end)
        if summary.of_teams != summaries[leader].of_teams:
            return Difference(leader, rank, True, summary.end)
    return None
