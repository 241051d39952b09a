"""Remarks: what a pass wants the user to know, when nothing is wrong."""

import logging
from collections.abc import Generator
from contextlib import contextmanager

from xdsl.ir import Operation

from shardir.dialects.dist.origin import position_of

logger = logging.getLogger("shardir.remarks")


def remark(op: Operation, text: str) -> None:
    """Logs a remark at the position in the user's source that `op` comes from."""
    remark_at(position_of(op), text)


def remark_at(where: str | None, text: str) -> None:
    """Logs a record that also carries the position and the bare text, as `where` and `text`."""
    prefix = f"{where}: " if where else ""
    logger.warning("%sremark: %s", prefix, text, extra={"where": where, "text": text})


@contextmanager
def muted() -> Generator[None]:
    """Drops the remarks of a trial compile, which the real one would repeat."""
    before = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = before
