"""One call of a step or of a model, as its caller describes it to `Session.run`."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

Details = dict[str, object]
"""Values that all ranks must share, under the names that an error shows."""

Rows = TypeVar("Rows")
Result = TypeVar("Result")


class Choice(NamedTuple, Generic[Result]):
    """How this rank would run a call: with one trace's program, or op by op."""

    details: Callable[[], Details]
    """Returns what tells this choice from another."""
    run: Callable[[], Result]
    """Runs the call, once all ranks have made the same choice. Collective."""


class Request(NamedTuple, Generic[Rows, Result]):
    """What differs between a training step, an evaluation and a call of a distributed model."""

    name: str
    """What an error calls it, as in "step 12"."""
    batch: Any
    choose: Callable[[Rows | None], Choice[Result]]
    """Finds the way to run the call. It may trace the model, but it must not communicate.

    It gets the result of `share_rows`, or None if `batch` is the global one.
    """
    share_rows: Callable[[], Rows] | None = None
    """Under `local=True`, tells the other ranks the shapes of this one's rows. Collective."""
    details: Callable[[], Details] = dict
    """Returns what the ranks must share whichever way they choose, such as hyperparameters."""
    awaits_update: bool = False
    """Whether the step goes on after the call, until the loop's optimizer has run."""
