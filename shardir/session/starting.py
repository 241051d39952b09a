"""Compiling a session's first program, and running its @startup to make the sharded state."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp

from shardir.comm.world import World
from shardir.passes.order import PIPELINE
from shardir.passes.pipeline import Pipeline
from shardir.runtime.executable import Executable
from shardir.runtime.hyperparameters import Hyperparameters
from shardir.runtime.sharded_state import ShardedState
from shardir.runtime.start import start
from shardir.session.compiler import compile_program
from shardir.session.packing.forms import offer_packing


class Started(NamedTuple):
    """A new state, with the program that has made it. A session is built from one."""

    state: ShardedState
    executable: Executable
    hyperparameters: Hyperparameters


def compile_and_start(
    module: ModuleOp,
    world: World,
    weights: Mapping[str, torch.Tensor] | None,
    optimizer: torch.optim.Optimizer | None = None,
    backend: str = "eager",
    pipeline: Pipeline = PIPELINE,
) -> Started:
    """Compiles `module` in place, and starts its state. Collective.

    Rank 0's `weights`, and the state that its `optimizer` has, override what @startup makes. The
    model and the optimizer are not changed, so a caller may try another program if this one fails.
    """
    planned = compile_program(module, world, pipeline=pipeline)
    hyperparameters = Hyperparameters(module, optimizer)
    state = ShardedState(module, world)
    executable = start(module, world, state, weights, optimizer, backend)
    offer_packing(executable, planned)
    return Started(state, executable, hyperparameters)
