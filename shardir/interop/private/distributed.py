"""The private APIs of `torch.distributed` that the runtime uses."""

import sys
from collections.abc import Generator
from contextlib import contextmanager

from torch.distributed import distributed_c10d


def abort_default_group() -> None:
    """Ends the process group as `destroy_process_group()` does, but waits for no other rank."""
    distributed_c10d._abort_process_group()


class HiddenDefaultGroup:
    """A default process group that exists only inside `shown`, where it is made too.

    Torch makes other groups only beside a default one, but they work without it.
    """

    def __init__(self) -> None:
        self._group: distributed_c10d.ProcessGroup | None = None

    @contextmanager
    def shown(self) -> Generator[None]:
        world = distributed_c10d._world
        before = world.default_pg
        excepthook = sys.excepthook  # torch would put "[rank0]:" before each line of a traceback
        world.default_pg = self._group
        try:
            yield
        finally:
            self._group = world.default_pg
            world.default_pg = before
            sys.excepthook = excepthook
