"""The types of `World.in_step`."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Details = Callable[[], Mapping[str, object]]
"""Gives the values that all ranks must share, by the names that an error shows. They are compared as text."""


@dataclass
class OpenCall:
    """One `in_step` block."""

    writes: bool = False
    """Set this just before the block changes state. If the block then fails, only a restoring call is admitted."""
    restores: bool = False
    """Whether the block overwrites all the state. Clear this if it turns out to have overwritten only a part."""


@dataclass
class CallHistory:
    """The calls that this rank has made on one `World`."""

    world: int
    timeout: float
    version: int = 0
    failed_call: str = ""
    attempts: Counter[str] = field(default_factory=Counter)

    def numbered(self, name: str) -> str:
        """The call's name with its number. Failed attempts count, so that ranks that skipped different batches
        disagree.
        """
        self.attempts[name] += 1
        return f"{name} {self.attempts[name]}"
