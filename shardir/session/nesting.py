"""Who makes a call: the loop itself, or Python that shardir runs for it, as `generate` calls the model."""

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto


class Outer(Enum):
    GENERATE = auto()
    FORWARD = auto()
    """A forward pass that runs op by op."""


_outers: ContextVar[tuple[Outer, ...]] = ContextVar("outers", default=())


def is_called_by_loop() -> bool:
    """Only such a call passes a rank's own rows under `local=True`. Any other has the global batch already."""
    return not _outers.get()


def is_generating() -> bool:
    return Outer.GENERATE in _outers.get()


def is_inside_forward() -> bool:
    return Outer.FORWARD in _outers.get()


@contextmanager
def calling_from(outer: Outer) -> Generator[None]:
    token = _outers.set((*_outers.get(), outer))
    try:
        yield
    finally:
        _outers.reset(token)
