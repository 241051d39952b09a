"""What the worlds have in common whose ranks' shards all lie in the caller's process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from shardir.backend.env import Env

T = TypeVar("T")


class InProcess(ABC):
    """The half of a `World` that brings functions and values to ranks, when none need travel."""

    ranks: Sequence[int]
    remote: Sequence[int] = ()

    @abstractmethod
    def run(self, function: Callable[[int], T]) -> list[T]: ...

    def map(
        self, function: Callable[[int], Sequence[T]], *, communicates: bool = False
    ) -> Sequence[Mapping[int, T]]:
        ranks = self.ranks
        rows = self.run(function) if communicates else [function(rank) for rank in ranks]
        if len(ranks) == 1:  # as under torchrun, where this is on the way of every op
            return [{ranks[0]: item} for item in rows[0]]
        return [dict(zip(ranks, column, strict=True)) for column in zip(*rows, strict=True)]

    def for_each(self, function: Callable[[int], object]) -> None:
        for rank in self.ranks:
            function(rank)

    def scatter(self, values: Mapping[int, T]) -> Mapping[int, T]:
        return values

    def share_envs(self, envs: Mapping[int, Env]) -> Mapping[int, Env]:
        return envs

    def share_ops(self, names: Iterable[str]) -> None:  # noqa: B027
        pass
