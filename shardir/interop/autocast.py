"""The state of `torch.autocast`, which each thread has for each type of device."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import NamedTuple

import torch


class AutocastState(NamedTuple):
    """This thread's autocast for one type of device, saved so that other code can run under it."""

    device_type: str
    enabled: bool
    dtype: torch.dtype
    """It counts even while autocast is off, as the default of an inner `torch.autocast`."""

    @staticmethod
    def current(device_type: str) -> "AutocastState":
        return AutocastState(
            device_type,
            torch.is_autocast_enabled(device_type),
            torch.get_autocast_dtype(device_type),
        )

    @contextmanager
    def applied(self) -> Generator[None]:
        """Puts this state in force for the block."""
        before = AutocastState.current(self.device_type)
        self._set()
        try:
            yield
        finally:
            before._set()

    def _set(self) -> None:
        torch.set_autocast_enabled(self.device_type, self.enabled)
        torch.set_autocast_dtype(self.device_type, self.dtype)


@contextmanager
def without_autocast() -> Generator[None]:
    """Turns autocast off for the block, on the CPU and on CUDA.

    It is for what a loop does outside its `torch.autocast` block, and for ops whose casts are
    already written out.
    """
    cpu = AutocastState.current("cpu")._replace(enabled=False)
    cuda = AutocastState.current("cuda")._replace(enabled=False)
    with cpu.applied(), cuda.applied():
        yield
