"""The types of `World.in_step`."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Details = Callable[[], Mapping[str, object]]
"""Gives the values that all ranks must share, by the names that an error shows. They are compared as text."""

DAMAGED = -1
"""The version of a state that is not the result of any whole step."""


@dataclass
class OpenCall:
    """One `in_step` block."""

    writes: bool = False
    """Set this just before the block changes state. If the block then fails, only a restoring call is admitted."""
    restores: bool = False
    """Whether the block overwrites all the state. Clear this if it turns out to have overwritten only a part."""
    saves: bool = False
    """Whether the block hands out the state, which must then be whole, and proved to come from equal values."""
    numbered: bool = False
    """Whether the block runs the model. Signal handlers get their turn at the start of one."""
    awaits_update: bool = False
    """Set this if the step goes on after the block, until the loop's optimizer has run."""
    unchecked: bool = False
    """Whether the block, and those inside it, go without their meetings."""
    must_meet: bool = False
    """Whether it meets even so, because it goes on to wait where no abort could wake it."""
    ballot: Callable[[], object] | None = None
    """Gives a value in which the ranks may differ. The meeting then sets `is_unanimous`."""
    is_unanimous: bool = True


@dataclass
class CallHistory:
    """The calls that this rank has made on one `World`."""

    world: int
    timeout: float
    version: int = 0
    """How many calls have changed the state, or `DAMAGED`."""
    cause_of_damage: str = ""
    attempts: Counter[str] = field(default_factory=Counter)

    def numbered(self, name: str) -> str:
        """Returns the call's name with its number.

        Failed attempts count, so that ranks that skipped different batches disagree.
        """
        self.attempts[name] += 1
        return f"{name} {self.attempts[name]}"

    def damage(self, cause: str) -> None:
        """Refuses every call from now on, except one that restores the state."""
        self.version = DAMAGED
        self.cause_of_damage = cause

    def record(self, call: OpenCall) -> None:
        """Takes note of a call that has succeeded."""
        if call.restores:
            self.version = 0
            self.cause_of_damage = ""
            self.attempts.clear()
        elif call.writes and self.version != DAMAGED:
            self.version += 1
