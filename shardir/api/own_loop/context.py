"""What all the calls of one distributed model, and of its parts, have in common."""

import torch

from shardir.api.own_loop.held_memory import HeldMemory
from shardir.api.own_loop.low_precision import LowPrecision
from shardir.api.own_loop.needs_program import needing_a_program
from shardir.api.own_loop.uncompiled import UncompiledTraining
from shardir.api.sharded_model import ShardedModel
from shardir.frontend.options import PRECISIONS
from shardir.options import Options


class CallContext:
    def __init__(
        self, model: torch.nn.Module, sharded: ShardedModel, options: Options, backend: str, local: bool = False
    ) -> None:
        self.model = model
        self.sharded = sharded
        self.options = options
        self.backend = backend
        self.world = sharded.world
        self.mesh = sharded.live.bindings.state.mesh
        self.is_local = local and not sharded.world.simulated
        """Whether the loop passes each rank its own rows. The simulator's one process has them all."""
        self.precision = LowPrecision(sharded.live, PRECISIONS.get(options.precision or ""))
        self.held = HeldMemory(sharded, options)
        self.uncompiled = UncompiledTraining(sharded, needing_a_program(options, backend))
