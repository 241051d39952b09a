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
    """Returns the program, ready to run, with `state` filled. Collective.

    It runs @startup, and then lets `weights` and the optimizer's own state override what that made.
    """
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
    """Returns the source for the state dict, and for whatever else @startup must be given."""
    known = {variable.name for variable in state.weights}
    others = [Variable((name,), (state.entries[name],)) for name in given if name not in known]
    tensors = {} if weights is None else weights
    variables = [*state.weights, *others]
    return WeightSource(world, variables, tensors, "state=", strict=weights is not None)


def _slots(
    world: World, state: ShardedState, module: ModuleOp, optimizer: torch.optim.Optimizer | None
) -> WeightSource:
    """Returns the source for the state that the optimizer has already built up."""
    slots: dict[str, torch.Tensor] = {}

    def read_slots() -> None:
        if optimizer:
            slots.update(slots_of(optimizer, module))

    gather(world.all_gather_object, read_slots)  # If one rank raises, all do.
    return WeightSource(world, state.slots, slots, "the optimizer's state", strict=False)


def _seed() -> int:
    """Returns a seed that follows from `torch.manual_seed`, without moving torch's generator."""
    generator = torch.default_generator.clone_state()
    return int(torch.randint(1 << 62, (), generator=generator, device="cpu"))
