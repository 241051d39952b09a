"""What a rank knows of each `World.in_step` block, and of the blocks that came before."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Details = Callable[[], Mapping[str, object]]
"""Gives the values that all ranks must share, by the names that an error shows.

They are compared as text.
"""

DAMAGED = -1
"""The version of a state that is not the result of any whole step."""


@dataclass
class OpenBlock:
    """One `in_step` block while it runs. Its body gets this, and may set some of the fields."""

    writes: bool = False
    """Whether the block has begun to change the state. Set this just before it does.

    If the block then fails, only one that restores the state is admitted.
    """
    restores: bool = False
    """Whether the block overwrites all the state. Clear this if it has overwritten only a part."""
    saves: bool = False
    """Whether the block hands out the state, which must be whole and come from equal values."""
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
    """Whether all ranks have given the same `ballot`."""


@dataclass
class WorldHistory:
    """What the calls that this rank has made on one `World` have done to its state."""

    world: int
    """Tells the worlds of one process apart. 0 is the process itself, as it connects or exits."""
    timeout: float
    """The longest that a meeting waits for another rank, in seconds."""
    version: int = 0
    """How many calls have changed the state, or `DAMAGED`."""
    cause_of_damage: str = ""
    attempts: Counter[str] = field(default_factory=Counter)

    def numbered(self, name: str) -> str:
        """Counts an attempt at a call, and returns its name and number, such as "step 12".

        Failed attempts count, so that ranks that skipped different batches disagree.
        """
        self.attempts[name] += 1
        return f"{name} {self.attempts[name]}"

    def damage(self, cause: str) -> None:
        """Refuses every call from now on, except one that restores the state."""
        self.version = DAMAGED
        self.cause_of_damage = cause

    def record(self, block: OpenBlock) -> None:
        """Takes note of a block that has succeeded."""
        if block.restores:
            self.version = 0
            self.cause_of_damage = ""
            self.attempts.clear()
        elif block.writes and self.version != DAMAGED:
            self.version += 1
