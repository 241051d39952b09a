"""The writes to live tensors since the ranks last compared them."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch

from shardir.comm.in_step.checksums import Checksum
from shardir.eager.live.storage import Write


class WriteLog:
    """A pointwise write does not communicate, so nothing stops one rank from making it alone, or with other values.

    Each rank keeps a checksum of what it wrote with, and the ranks compare those at their next step or save.
    Tensors on a GPU go to `World.expect_equal` instead, which does not wait for them.
    """

    def __init__(self) -> None:
        self._checksums: dict[str, int] = {}
        self._latest: tuple[Write | None, int] = None, 0

    def note(self, name: str, write: Write) -> None:
        earlier = 0 if write.replaces_all else self._checksums.get(name, 0)
        if write is not self._latest[0]:  # one `foreach` op or fused update writes many tensors
            self._latest = write, checksum_of([write.op, write.arguments])
        self._checksums[name] = zlib.crc32(self._latest[1].to_bytes(4), earlier)

    def forget(self, name: str) -> None:
        self._checksums.pop(name, None)

    def clear(self) -> None:
        self._checksums.clear()
        self._latest = None, 0

    def details(self) -> dict[str, object]:
        """For `World.in_step`."""
        return {
            f"checksum of the writes to {name!r}": f"{value:08x}"
            for name, value in self._checksums.items()
        }


def checksum_of(item: object) -> int:
    return zlib.crc32(repr(list(_values_in(item))).encode())


def _values_in(item: Any) -> Iterator[object]:
    if isinstance(item, list | tuple | dict):
        for part in item.values() if isinstance(item, dict) else item:
            yield from _values_in(part)
    elif isinstance(item, torch.Tensor) and item.is_cpu:
        yield Checksum(item).value
    elif isinstance(item, int | float | complex | str):
        yield item
