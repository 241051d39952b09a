"""The state of a new program, into which the values of earlier ones move."""

from collections.abc import Iterable, Mapping

import torch


class Room(dict[str, torch.Tensor]):
    """One rank's shards for a new program, by name. Those that await a value keep only the shape
    that @startup gave them.

    Each gets its memory as its value moves in and frees the old shard. Otherwise a rank would hold
    its state twice.
    """

    def __init__(self, shards: Mapping[str, torch.Tensor], awaiting: Iterable[str]) -> None:
        super().__init__(shards)
        self._awaiting = set(awaiting)

    def __setitem__(self, name: str, shard: torch.Tensor) -> None:
        if name in self._awaiting:
            shard = torch.empty(shard.shape, dtype=shard.dtype, device="meta")
        super().__setitem__(name, shard)

    def __reduce__(self) -> tuple[object, ...]:
        return Room, (dict(self), self._awaiting)

    def furnish(self, name: str, shard: torch.Tensor) -> torch.Tensor:
        """Puts a real shard in the place of a shape, and returns it."""
        self._awaiting.discard(name)
        self[name] = shard
        return shard
