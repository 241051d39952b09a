"""What an error on some ranks means for all of them."""

import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardir.comm.groups import UNKNOWN_COUNT, PeerError
from shardir.support.errors import ShardirError


class Failure(NamedTuple):
    """An exception on a worker, as plain data."""

    kind: str
    message: str
    stack: str
    is_echo: bool
    """Whether it only shows that another rank has failed."""
    is_late: bool = False
    """Whether it came from a command that the script did not wait for."""
    spoils: bool = False
    """Whether such a command has failed to write, so that the ranks' values no longer fit."""

    @staticmethod
    def of(error: Exception) -> "Failure":
        stack = "".join(traceback.format_exception(error))
        return Failure(type(error).__name__, str(error), stack, isinstance(error, PeerError))

    def is_like(self, other: "Failure | None") -> bool:
        return other is not None and (other.kind, other.message) == (self.kind, self.message)

    def as_error(self, worker: str) -> Exception:
        """Returns the error to raise in the script, which names the worker."""
        when = " in an earlier op" if self.is_late else ""
        is_out_of_memory = self.kind == torch.OutOfMemoryError.__name__
        kind = PeerError if self.is_echo else ShardirError
        message = f"{worker} raised {self.kind}{when}: {self.message}"
        error = torch.OutOfMemoryError(message) if is_out_of_memory else kind(message)
        error.add_note(f"\nOn {worker}:\n{self.stack.rstrip()}")
        return error


class Reply(NamedTuple):
    """How a command has ended on one rank."""

    value: Any = None
    failure: Failure | None = None
    collectives: int = 0
    """How many the rank has started for it, or `UNKNOWN_COUNT` if one may be half done."""


def first_cause(replies: Mapping[int, Reply]) -> tuple[int, Failure] | None:
    """Returns the rank whose failure best explains the others', with that failure."""
    failures = [(rank, reply.failure) for rank, reply in replies.items() if reply.failure]
    return min(failures, key=lambda pair: (pair[1].is_echo, not pair[1].is_late), default=None)


def leave_groups_usable(replies: Mapping[int, Reply]) -> bool:
    """Returns whether all ranks have stopped after the same collectives, so that none is open."""
    counts = {reply.collectives for reply in replies.values()}
    return len(counts) == 1 and UNKNOWN_COUNT not in counts
