"""The workers' environments of one program, which follow those that the script keeps for them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from shardir.backend.env import Env
from shardir.comm.workers import held
from shardir.comm.workers.handles import RemoteTensor, Spread
from shardir.comm.workers.wire import Handle, Recipe
from shardir.interop.private.modules import dict_versions

if TYPE_CHECKING:
    from shardir.comm.workers.crew import Crew


class EnvCopies:
    """An `Env` on each worker, which is told the names of its state when those have changed."""

    def __init__(self, crew: Crew, copies: Spread[Any]) -> None:
        self._crew = crew
        self.copies = copies
        self._versions: list[int | None] = [None] * crew.size

    def follow(self, envs: Mapping[int, Env]) -> None:
        versions = dict_versions(env.state for env in envs.values())
        for rank in range(1, self._crew.size):
            if versions[rank] != self._versions[rank]:
                self._crew.tell(rank, partial(_set_state, self.copies, _keys_of(envs[rank].state)))
                self._versions[rank] = versions[rank]


class SharedEnvs(Handle, Mapping[int, Env]):
    """The script's environments. A worker gets its copy, with rank 0's random state of the moment."""

    def __init__(self, envs: Mapping[int, Env], copies: EnvCopies) -> None:
        self._envs = envs
        self._copies = copies.copies

    def __getitem__(self, rank: int) -> Env:
        return self._envs[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self._envs)

    def __len__(self) -> int:
        return len(self._envs)

    def on_worker(self) -> Recipe:
        first = self._envs[0]
        exact = first.rng.exact and first.rng.exact.get_state()
        return _updated, (self._copies, first.rng.seed, first.rng.step, exact, first.changing)


def _keys_of(state: Mapping[str, torch.Tensor]) -> dict[str, held.Key]:
    """Returns the keys of a worker's shards. A meta tensor only keeps the place of one."""
    shards = {name: shard for name, shard in state.items() if not shard.is_meta}
    keys = {name: shard.key for name, shard in shards.items() if isinstance(shard, RemoteTensor)}
    assert len(keys) == len(shards), "a worker's state is made on that worker, by `World.map`"
    return keys


def _set_state(envs: Mapping[int, Any], keys: Mapping[str, held.Key], rank: int) -> None:
    envs[rank].state = held.Named(keys)


def _updated(
    envs: Mapping[int, Env],
    seed: int,
    step: int,
    exact: torch.Tensor | None,
    changing: Collection[str],
) -> Mapping[int, Env]:
    env = envs[held.rank]
    env.rng.seed = seed
    env.rng.step = step
    env.rng.exact = None if exact is None else torch.Generator().set_state(exact)
    env.changing = changing
    return envs
