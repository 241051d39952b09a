"""Work that the processes do together: they all carry on, or they all raise the same error."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

from shardir.comm.groups import PeerError
from shardir.comm.in_step.status import reason_of
from shardir.support.errors import MemoryLimitError, ShardirError

T = TypeVar("T")

Exchange = Callable[[Any], list[Any]]
"""An all-gather of Python objects, with one item for each process."""


def together(
    exchange: Exchange, work: Callable[[], T], share: Callable[[T], Any] | None = None
) -> tuple[T, list[Any]]:
    """Does `work` in every process, and raises in all of them if it fails in any.

    So no process is left waiting in a later collective. Returns this process's result, and what
    `share` makes of each process's result, in the order of the ranks.
    """
    try:
        result = work()
        shared = share(result) if share else None
    except Exception as error:
        # After a lost peer, the exchange's own error may give the cause, so it is let through. Any
        # other error says more than a failed exchange would.
        with nullcontext() if isinstance(error, PeerError) else suppress(ShardirError):
            # Callers try again after this one kind, so all must see it as that.
            kind = MemoryLimitError if isinstance(error, MemoryLimitError) else ShardirError
            exchange((reason_of(error), kind))
        raise
    outcomes = exchange((None, shared))
    for rank, (message, kind) in enumerate(outcomes):
        if message is not None:
            raise kind(f"{message} (on rank {rank})")
    return result, [shared for _, shared in outcomes]


def gather(exchange: Exchange, work: Callable[[], T]) -> list[T]:
    """Returns every process's result of `work`. See `together`."""
    return together(exchange, work, lambda result: result)[1]


def require_same_program(fingerprints: list[str]) -> None:
    """Raises unless all ranks' fingerprints are equal."""
    if others := [rank for rank, digest in enumerate(fingerprints) if digest != fingerprints[0]]:
        raise ShardirError(
            f"rank 0 and rank {others[0]} compiled different programs; every rank must pass the "
            "same model, batch shapes, mesh, optimizer and options. If the order of a set "
            "decides what the model computes, sort the set, or give all ranks one PYTHONHASHSEED"
        )
