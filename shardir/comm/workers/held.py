"""What a worker keeps for the script. The script's handles unpickle as calls of these functions."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import torch

Key = tuple[int, int]
"""The number of a command and the position of a result, or minus a rank and that rank's count."""

values: dict[Key, Any] = {}
attachments: list[torch.Tensor] = []
"""The tensors that have come from the script's GPU with the running command."""

rank = 0
gpu = torch.device("cuda", 0)

_numbers = count()


def keep(value: object) -> Key:
    """Stores a value under a key of this worker's own, and returns that."""
    key = (-rank, next(_numbers))
    values[key] = value
    return key


def value_of(key: Key) -> Any:
    if key not in values:
        raise LookupError("a value is missing, since the op that should have made it has failed")
    return values[key]


def by_rank(key: Key) -> dict[int, Any]:
    """Returns a value as the only item of a mapping by rank."""
    return {rank: value_of(key)}


def attachment(index: int) -> torch.Tensor:
    return attachments[index]


def own_gpu() -> torch.device:
    return gpu


class Named(Mapping[str, Any]):
    """Some of the values, by name. It keeps none of them alive once the script has dropped it."""

    def __init__(self, keys: Mapping[str, Key]) -> None:
        self._keys = keys

    def __getitem__(self, name: str) -> Any:
        return value_of(self._keys[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
