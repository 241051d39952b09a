"""What all the calls of one distributed model, and of its parts, have in common."""

import torch

from shardir.frontend.options import PRECISIONS
from shardir.options.definitions import Options
from shardir.session.fallback.low_precision import LowPrecision
from shardir.session.fallback.needs_program import needing_a_program
from shardir.session.fallback.uncompiled import UncompiledTraining
from shardir.session.held_memory import HeldMemory
from shardir.session.session import ShardedModel


class CallContext:
    def __init__(
        self,
        model: torch.nn.Module,
        sharded: ShardedModel,
        options: Options,
        backend: str,
        local: bool = False,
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
