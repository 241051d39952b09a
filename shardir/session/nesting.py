"""Who makes a call: the loop itself, or Python that shardir runs for it, such as `generate`."""

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto

from shardir.interop.private.autograd import is_in_backward


class Outer(Enum):
    """What shardir is running when a call of a model or of a submodule comes."""

    GENERATE = auto()
    FORWARD = auto()
    """A forward pass that runs op by op."""


_outers: ContextVar[tuple[Outer, ...]] = ContextVar("outers", default=())


def is_called_by_loop() -> bool:
    """Returns whether the loop makes this call. Any other has the global batch, even if local."""
    return not _outers.get()


class Caller:
    """Remembers who last called one module, since a checkpoint repeats that call from nowhere."""

    def __init__(self) -> None:
        self._was_loop = True

    def is_loop(self) -> bool:
        """Does `is_called_by_loop` for a call of the module. Ask at every call."""
        if not is_in_backward():
            self._was_loop = is_called_by_loop()
        return self._was_loop and is_called_by_loop()


def is_generating() -> bool:
    return Outer.GENERATE in _outers.get()


def is_inside_forward() -> bool:
    return Outer.FORWARD in _outers.get()


@contextmanager
def calling_from(outer: Outer) -> Generator[None]:
    """Marks the calls in the block as made by `outer`."""
    token = _outers.set((*_outers.get(), outer))
    try:
        yield
    finally:
        _outers.reset(token)
