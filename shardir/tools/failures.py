"""Turning an exception into what `shardir-opt` says about it."""

import os
import traceback

from shardir.passes import driver
from shardir.passes.registry import PASSES
from shardir.support.errors import ShardirError
from shardir.tools.diagnostics import Diagnostic


def diagnostic_of(error: Exception) -> Diagnostic:
    """Returns the error to print. One from a user's pass comes with its traceback."""
    passes = driver.failed_passes(error)
    notes = [f"note: {note}" for note in driver.other_notes(error)]
    if isinstance(error, ShardirError):
        return Diagnostic("error", error.message, error.where, tuple(notes))
    if os.environ.get("SHARDIR_DEBUG"):
        raise error
    if passes and passes[0] not in PASSES:
        within = f", on a candidate of the pass {passes[-1]}" if len(passes) > 1 else ""
        message = f"the pass {passes[0]} failed{within}: {error!r:.300}"
        return Diagnostic("error", message, None, (_traceback_in_pass(error), *notes))
    subject = f"the pass {passes[0]} " if passes else ""
    message = f"{subject}cannot process this program: {error!r:.300}; set SHARDIR_DEBUG=1 for the traceback"
    return Diagnostic("error", message, None, tuple(notes))


def _traceback_in_pass(error: Exception) -> str:
    """Returns the traceback from the pass's `apply` on, with any exceptions that led to it."""
    shown = traceback.TracebackException.from_exception(error)
    in_driver = [i for i, frame in enumerate(shown.stack) if frame.filename == driver.__file__]
    del shown.stack[: max(in_driver, default=-1) + 1]
    shown.__notes__ = None
    return "".join(shown.format()).rstrip()
