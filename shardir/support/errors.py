"""The one exception that a user can cause, and the warning that goes with it."""

from collections.abc import Iterable
from difflib import get_close_matches


class ShardirError(Exception):
    """Bad input, or a request that cannot give the one-device answer.

    `where` is a position such as `input.mlir:3:8` or `model.py:42`, when one is known.
    """

    def __init__(self, message: str, where: str | None = None) -> None:
        super().__init__(f"{where}: {message}" if where else message)
        self.message = message
        self.where = where

    def extend(self, text: str) -> None:
        """Appends `text` to the message."""
        self.message += text
        self.args = (f"{self.args[0]}{text}",)


class MemoryLimitError(ShardirError):
    """A refusal because `memory_limit` cannot be met. With more room, a new try may succeed."""


class ShardirWarning(UserWarning):
    """Something in the model that compiles, but may not do what its author expects."""


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Returns the tail of an error message that offers the closest of `choices`, or ""."""
    closest = get_close_matches(name, list(choices), n=1, cutoff=0.5)
    return f"; did you mean {closest[0]!r}?" if closest else ""
