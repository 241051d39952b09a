"""The state of `torch.autocast`, which each thread has for each type of device."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import NamedTuple

import torch


class AutocastState(NamedTuple):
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
    """For what a loop does outside its `torch.autocast` block, and for ops whose casts are already written out."""
    cpu, cuda = (
        AutocastState.current(device_type)._replace(enabled=False)
        for device_type in ("cpu", "cuda")
    )
    with cpu.applied(), cuda.applied():
        yield
