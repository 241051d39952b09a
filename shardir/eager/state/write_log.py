"""The writes to live tensors since the ranks last compared them."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch

from shardir.comm.in_step.checksums import Checksum
from shardir.eager.live.storage import Write


class WriteLog:
    """Keeps a checksum of the writes to each variable, for the next step or save to compare.

    A pointwise write does not communicate, so nothing else stops one rank from making it alone, or
    with other values. Tensors on a GPU go to `World.expect_equal` instead, which does not wait for
    them.
    """

    def __init__(self) -> None:
        self._checksums: dict[str, int] = {}
        self._latest_write: Write | None = None
        self._latest_checksum = 0

    def note(self, name: str, write: Write) -> None:
        """Adds a write to a variable's checksum. One that replaces all of it starts anew."""
        earlier = 0 if write.replaces_all else self._checksums.get(name, 0)
        if write is not self._latest_write:  # one `foreach` op or fused update writes many tensors
            self._latest_checksum = checksum_of([write.op, write.arguments])
            self._latest_write = write
        self._checksums[name] = zlib.crc32(self._latest_checksum.to_bytes(4), earlier)

    def forget(self, name: str) -> None:
        self._checksums.pop(name, None)

    def clear(self) -> None:
        self._checksums.clear()
        self._latest_write = None

    def details(self) -> dict[str, object]:
        """Returns the checksums as details that `World.in_step` compares."""
        return {
            f"checksum of the writes to {name!r}": f"{value:08x}"
            for name, value in self._checksums.items()
        }


def checksum_of(item: object) -> int:
    """Returns a checksum of the numbers, strings and CPU tensors in nested containers."""
    return zlib.crc32(repr(list(_values_in(item))).encode())


def _values_in(item: Any) -> Iterator[object]:
    if isinstance(item, list | tuple | dict):
        parts = item.values() if isinstance(item, dict) else item
        for part in parts:
            yield from _values_in(part)
    elif isinstance(item, torch.Tensor) and item.is_cpu:
        yield Checksum(item).value
    elif isinstance(item, int | float | complex | str):
        yield item
