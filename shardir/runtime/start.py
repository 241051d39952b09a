"""Giving a compiled program its first state."""

from collections.abc import Mapping

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.backend.env import Env
from shardir.backend.random_streams import RandomStreams
from shardir.comm.agreement import gather
from shardir.comm.world import World
from shardir.runtime.executable import Executable
from shardir.runtime.sharded_state import ShardedState, Variable
from shardir.runtime.weight_source import (
    WeightSource,
    cut_given,
    given_names,
    require_given,
    slots_of,
)


def start(
    module: ModuleOp,
    world: World,
    state: ShardedState,
    weights: Mapping[str, torch.Tensor] | None,
    optimizer: torch.optim.Optimizer | None,
    backend: str,
) -> Executable:
    """Runs @startup, and then lets `weights` and the optimizer's own state override what it made."""
    given = given_names(module)
    supply = _weights(world, state, given, weights)
    require_given(given, supply)
    slots = _slots(world, state, module, optimizer)
    seed = world.all_gather_object(_seed())[0]
    envs = {
        rank: Env(world.device, state.shards[rank], None, world.comm(rank), RandomStreams(seed))
        for rank in world.ranks
    }
    executable = Executable(module, world, envs, backend)
    for rank, cuts in cut_given(module, supply, world).items():
        envs[rank].given = cuts
    executable.start()
    for env in envs.values():
        env.given = None
    supply.assign(state, but=set(given))
    slots.assign(state)
    return executable


def _weights(
    world: World, state: ShardedState, given: list[str], weights: Mapping[str, torch.Tensor] | None
) -> WeightSource:
    known = {value.name for value in state.weights}
    others = [Variable((name,), (state.entries[name],)) for name in given if name not in known]
    return WeightSource(
        world,
        [*state.weights, *others],
        {} if weights is None else weights,
        "state=",
        weights is not None,
    )


def _slots(
    world: World, state: ShardedState, module: ModuleOp, optimizer: torch.optim.Optimizer | None
) -> WeightSource:
    slots: dict[str, torch.Tensor] = {}
    gather(world.all_gather_object, lambda: optimizer and slots.update(slots_of(optimizer, module)))
    return WeightSource(world, state.slots, slots, "the optimizer's state", strict=False)


def _seed() -> int:
    """Follows from `torch.manual_seed`, and leaves torch's generator where it is."""
    return int(
        torch.randint(1 << 62, (), generator=torch.default_generator.clone_state(), device="cpu")
    )
